"""The request being served, as seen from any code that it calls."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue

if TYPE_CHECKING:
    from tellwhy._asgi.record import Payload, RequestRecord, UpstreamCall
    from tellwhy._diagnosis.response import ResponseReader
    from tellwhy._errors.failure import Failure
    from tellwhy._errors.verdict import Plan
    from tellwhy._protocols.protocol import Protocol


@dataclass(slots=True)
class RequestContext:
    """What is learned while a request is served. Its record is made from this, once, at the end."""

    id: str
    catalogue: Catalogue = DEFAULT_CATALOGUE
    fold_message: bool = False
    # The keys that the caller presented. They are scrubbed within this request only, so that a
    # caller cannot blank out a word in everyone's telemetry by sending it as a key.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    # How errors are written. None outside the routes of a wire protocol.
    protocol: "Protocol | None" = None

    account_id: str | None = None
    own_key: bool = False
    plan: "Plan | None" = None
    payload: "Payload | None" = None
    calls: "list[UpstreamCall]" = field(default_factory=list)
    failure: "Failure | None" = None

    # Once this is set, an event stream's headers wait for its first event, but only this long.
    keep_alive_s: float | None = None
    stream: "ResponseReader | None" = None
    written_at: float = 0.0
    # True while only a part of an event has gone out, so that nothing else may be written.
    is_inside_event: bool = False
    # The status that has gone out.
    status: int | None = None

    on_record: "Callable[[RequestRecord], object] | None" = None
    # False for a request that is only counted, such as one of a flood of bad keys.
    stored: bool = True
    finished: bool = False


current_request: ContextVar[RequestContext | None] = ContextVar("tellwhy.request", default=None)


def request_id() -> str | None:
    """The id of the request being served, or None outside one."""
    request = current_request.get()
    return request.id if request else None
