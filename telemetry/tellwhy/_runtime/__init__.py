"""Spans, logs, events and their export."""
