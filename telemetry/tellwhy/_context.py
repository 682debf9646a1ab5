"""The part of the current work that spans, logs and events need. `_work` adds the rest."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

from tellwhy._errors.context import WorkContext, work_context


@dataclass(slots=True)
class TelemetryContext(WorkContext):
    account_id: str | None = None
    # False for a request that is only counted, such as one of a flood of bad keys.
    stored: bool = True
    # An exception that a framework has turned into its own 500. The door reports it.
    unhandled: Exception | None = None


telemetry_context = cast("ContextVar[TelemetryContext | None]", work_context)
