"""The store: accounts, request records, telemetry and events, in SQLite or PostgreSQL."""

from tellwhy_services.store.database import Store
from tellwhy_services.store.opening import open_store

__all__ = ["Store", "open_store"]
