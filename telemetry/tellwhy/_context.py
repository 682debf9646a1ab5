"""The request being served, as seen from any code that it calls."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue

if TYPE_CHECKING:
    from tellwhy._errors.failure import Failure


@dataclass(slots=True)
class RequestContext:
    id: str
    catalogue: Catalogue = DEFAULT_CATALOGUE
    fold_message: bool = False
    # The keys that the caller presented. They are scrubbed within this request only, so that a
    # caller cannot blank out a word in everyone's telemetry by sending it as a key.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    account_id: str | None = None
    failure: "Failure | None" = None
    # False for a request that is only counted, such as one of a flood of bad keys.
    stored: bool = True


current_request: ContextVar[RequestContext | None] = ContextVar("tellwhy.request", default=None)


def request_id() -> str | None:
    """The id of the request being served, or None outside one."""
    request = current_request.get()
    return request.id if request else None
