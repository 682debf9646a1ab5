"""Sending telemetry to a backend that may be slow or down, without holding up a request."""
