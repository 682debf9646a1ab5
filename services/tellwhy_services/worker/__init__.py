"""The caller's side: clients that retry only what can succeed, and the warning about failures.

Names load on first use, so that showing the warning costs no HTTP client or tracing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tellwhy_services.worker.calls import Answer
    from tellwhy_services.worker.clients import AsyncClient, Client
    from tellwhy_services.worker.warning import with_warning

__all__ = ["Answer", "AsyncClient", "Client", "with_warning"]

_MODULE_OF = {
    "Answer": "calls",
    "AsyncClient": "clients",
    "Client": "clients",
    "with_warning": "warning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
