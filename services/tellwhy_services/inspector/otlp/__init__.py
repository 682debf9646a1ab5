"""Other services' spans and logs, over OTLP/HTTP or from files."""

from tellwhy_services.inspector.otlp.receiver import routes
from tellwhy_services.inspector.otlp.responses import status_response

__all__ = ["routes", "status_response"]
