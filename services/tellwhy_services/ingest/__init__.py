"""Other services' spans, logs and events, over OTLP/HTTP or from files."""
