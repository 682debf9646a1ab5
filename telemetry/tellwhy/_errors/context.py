"""The part of the current work that wording and scrubbing need. `_work` adds the rest."""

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


work_context: ContextVar[WorkContext | None] = ContextVar("tellwhy.work", default=None)


def request_id() -> str | None:
    """The id of the request or the job being served, or None outside one."""
    work = work_context.get()
    return work.id if work else None
