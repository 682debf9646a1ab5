"""The request being served, as seen from any code that it calls."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from tellwhy._errors.context import WorkContext, work_context

if TYPE_CHECKING:
    from tellwhy._asgi.record import Payload, UpstreamCall
    from tellwhy._diagnosis.response import ResponseReader
    from tellwhy._errors.failure import Failure
    from tellwhy._protocols.protocol import Protocol
    from tellwhy._record import RequestRecord
    from tellwhy._verdict.wording import Plan


@dataclass(slots=True)
class RequestContext(WorkContext):
    """What is learned while a request is served. Its record is made from this, once, at the end."""

    fold_message: bool = False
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


current_request = cast("ContextVar[RequestContext | None]", work_context)
