"""What one file does, in words that fit every language: responses, telemetry, handlers."""
