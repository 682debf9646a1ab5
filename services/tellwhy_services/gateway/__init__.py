"""The gateway: one upstream attempt per request, and one verdict on it."""
