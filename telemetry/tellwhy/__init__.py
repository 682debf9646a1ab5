"""Classify a failure once, carry its sentence, and keep secrets out of telemetry.

Everything public is importable from here. Names load on first use, so that a short command does
not pay for tracing or a web framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tellwhy._catalogue import Catalogue as Catalogue
    from tellwhy._codes import Cause as Cause
    from tellwhy._codes import Code as Code
    from tellwhy._codes import Kind as Kind
    from tellwhy._codes import Scope as Scope
    from tellwhy._configure import configure as configure
    from tellwhy._configure import flush as flush
    from tellwhy._context import request_id as request_id
    from tellwhy._describe import describe_failure as describe_failure
    from tellwhy._diagnosis import Diagnosis as Diagnosis
    from tellwhy._diagnosis import Reason as Reason
    from tellwhy._diagnosis import Rule as Rule
    from tellwhy._diagnosis import diagnose as diagnose
    from tellwhy._events import Event as Event
    from tellwhy._events import emit as emit
    from tellwhy._failure import Failure as Failure
    from tellwhy._middleware import Middleware as Middleware
    from tellwhy._reader import failure_from_response as failure_from_response
    from tellwhy._response import error_response as error_response
    from tellwhy._scrubbing import register_pattern as register_pattern
    from tellwhy._scrubbing import register_secret as register_secret
    from tellwhy._scrubbing import scrub as scrub

_MODULE_OF = {
    "Catalogue": "_catalogue",
    "Cause": "_codes",
    "Code": "_codes",
    "Diagnosis": "_diagnosis",
    "Event": "_events",
    "Failure": "_failure",
    "Kind": "_codes",
    "Middleware": "_middleware",
    "Reason": "_diagnosis",
    "Rule": "_diagnosis",
    "Scope": "_codes",
    "configure": "_configure",
    "describe_failure": "_describe",
    "diagnose": "_diagnosis",
    "emit": "_events",
    "error_response": "_response",
    "failure_from_response": "_reader",
    "flush": "_configure",
    "register_pattern": "_scrubbing",
    "register_secret": "_scrubbing",
    "request_id": "_context",
    "scrub": "_scrubbing",
}

# Hidden from type checkers, which read the imports above and so still catch a misspelt name.
if not TYPE_CHECKING:
    __all__ = list(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tellwhy' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"tellwhy.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
