"""Other services' spans, logs and events, over OTLP/HTTP or from files."""

from tellwhy_services.ingest.receiver import routes, status_response

__all__ = ["routes", "status_response"]
