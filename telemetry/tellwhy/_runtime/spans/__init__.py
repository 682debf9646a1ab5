"""Traces: the provider, the scrubbing boundary behind it, and calls to other services."""
