"""Events from the store to the configured sinks."""

from tellwhy_services.delivery.worker import job

__all__ = ["job"]
