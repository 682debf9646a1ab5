"""The gateway: one answered upstream call for each request, and one verdict on it."""
