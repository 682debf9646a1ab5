"""The part of the current work that the layers below `_work` need."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue


@dataclass(slots=True)
class WorkContext:
    id: str
    catalogue: Catalogue = DEFAULT_CATALOGUE
    # The keys that the caller presented. They are scrubbed within this work only, so that a
    # caller cannot blank out a word in everyone's telemetry by sending it as a key.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    account_id: str | None = None
    # False for a request that is only counted, such as one of a flood of bad keys.
    stored: bool = True
    # An exception that a framework has turned into its own 500. The door reports it.
    unhandled: Exception | None = None


work_context: ContextVar[WorkContext | None] = ContextVar("tellwhy.work", default=None)


def request_id() -> str | None:
    """The id of the request or the job being served, or None outside one."""
    work = work_context.get()
    return work.id if work else None
