"""Classify a failure once, carry its sentence, and keep secrets out of telemetry.

Everything public is importable from here. Names load on first use, so that a short command does
not pay for tracing or a web framework.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tellwhy._diagnosis.describe import describe_failure as describe_failure
    from tellwhy._diagnosis.envelope import failure_from_response as failure_from_response
    from tellwhy._diagnosis.response import diagnose as diagnose
    from tellwhy._diagnosis.result import Diagnosis as Diagnosis
    from tellwhy._diagnosis.rule import Rule as Rule
    from tellwhy._errors.catalogue import Catalogue as Catalogue
    from tellwhy._errors.codes import Cause as Cause
    from tellwhy._errors.codes import Code as Code
    from tellwhy._errors.codes import Kind as Kind
    from tellwhy._errors.codes import Scope as Scope
    from tellwhy._errors.context import request_id as request_id
    from tellwhy._errors.failure import Failure as Failure
    from tellwhy._errors.reasons import Reason as Reason
    from tellwhy._runtime.events import Event as Event
    from tellwhy._runtime.events import emit as emit
    from tellwhy._runtime.export import flush as flush
    from tellwhy._scrubbing import register_pattern as register_pattern
    from tellwhy._scrubbing import register_secret as register_secret
    from tellwhy._scrubbing import scrub as scrub
    from tellwhy._work.asgi import Middleware as Middleware
    from tellwhy._work.configure import configure as configure
    from tellwhy._work.configure import unconfigure as unconfigure
    from tellwhy._work.django import DjangoMiddleware as DjangoMiddleware
    from tellwhy._work.envelope import error_response as error_response
    from tellwhy._work.instrument import instrument as instrument
    from tellwhy._work.jobs import job as job
    from tellwhy._work.upstream import failure_from_upstream as failure_from_upstream
    from tellwhy._work.upstream import guard_stream as guard_stream
    from tellwhy._work.work import set_account as set_account
    from tellwhy._work.wsgi import WSGIMiddleware as WSGIMiddleware

_MODULE_OF = {
    "Catalogue": "_errors.catalogue",
    "Cause": "_errors.codes",
    "Code": "_errors.codes",
    "Diagnosis": "_diagnosis.result",
    "DjangoMiddleware": "_work.django",
    "Event": "_runtime.events",
    "Failure": "_errors.failure",
    "Kind": "_errors.codes",
    "Middleware": "_work.asgi",
    "Reason": "_errors.reasons",
    "Rule": "_diagnosis.rule",
    "Scope": "_errors.codes",
    "WSGIMiddleware": "_work.wsgi",
    "configure": "_work.configure",
    "describe_failure": "_diagnosis.describe",
    "diagnose": "_diagnosis.response",
    "emit": "_runtime.events",
    "error_response": "_work.envelope",
    "failure_from_response": "_diagnosis.envelope",
    "failure_from_upstream": "_work.upstream",
    "flush": "_runtime.export",
    "guard_stream": "_work.upstream",
    "instrument": "_work.instrument",
    "job": "_work.jobs",
    "register_pattern": "_scrubbing",
    "register_secret": "_scrubbing",
    "request_id": "_errors.context",
    "scrub": "_scrubbing",
    "set_account": "_work.work",
    "unconfigure": "_work.configure",
}

# OpenTelemetry raises at a bad value of these as it is imported, so we must get there first.
if any(
    name.startswith("OTEL_") and name.endswith(("_PROPAGATORS", "_LIMIT", "_PROVIDER"))
    for name in os.environ
):
    import_module("tellwhy._runtime.environment").discard_invalid()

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
