"""The inspector: from a request id to its cause, and who has gone dark."""
