"""Other services' spans and logs, over OTLP/HTTP or from files."""

from tellwhy_services.ingest.receiver import routes
from tellwhy_services.ingest.responses import status_response

__all__ = ["routes", "status_response"]
