"""What is learned while a request or a job runs."""

import hashlib
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, cast

from tellwhy._diagnosis.response import ResponseReader
from tellwhy._errors.context import WorkContext, work_context
from tellwhy._errors.failure import Failure
from tellwhy._protocols.protocol import Protocol, Route
from tellwhy._record import Call, RequestRecord
from tellwhy._runtime.state import RUNTIME, warn
from tellwhy._scrubbing import scrub, scrub_emails
from tellwhy._verdict.wording import Plan, verdict_of

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext

_NO_CALL = Call(0)


@dataclass(slots=True)
class Work(WorkContext):
    """Any code that the work calls may add to this. Its record is made from it, once."""

    DEFAULT_KEEP_ALIVE_S: ClassVar[float] = 15.0

    # From the request's head.
    route: Route | None = None
    client_request_id: str | None = None
    attempt: int | None = None
    fold_message: bool = False
    # How errors are written. None outside the routes of a wire protocol.
    protocol: Protocol | None = None
    # Makes the door's kind of response from a body, a status and headers. None for Starlette's.
    make_response: Callable[[bytes, int, dict[str, str]], Any] | None = None

    key_id: str | None = None
    own_key: bool = False
    plan: Plan | None = None
    # From the request's body, which only our gateway reads.
    model: str | None = None
    asks_for_stream: bool = False
    body_bytes: int = 0
    # Our gateway's attempts. A service's calls reach the inspector as spans, so are not kept.
    calls: list[Call] = field(default_factory=list)
    # The last failed call's, until another makes up for it. The work's own failure outranks it.
    call_failure: Failure | None = None
    failed_operation: str | None = None
    upstream_request_id: str | None = None
    failure: Failure | None = None
    # If our gateway made no call: where the failure showed, and which connection was cooling down.
    connection: str | None = None
    source: str = "gateway"
    # A job inside a request shares this with it, so that the two emit one cap event.
    announced_caps: set[str | None] = field(default_factory=set)

    # Once this is set, an event stream's headers wait for its first event, but only this long.
    keep_alive_s: float | None = None
    stream: ResponseReader | None = None
    written_at: float = 0.0
    # True while only a part of an event has gone out, so that nothing else may be written.
    is_inside_event: bool = False
    # The status that has gone out.
    status: int | None = None

    on_record: Callable[[RequestRecord], object] | None = None
    finished: bool = False

    @staticmethod
    def current() -> "Work | None":
        return current_work.get()

    def to_record(
        self, started_at: float, duration_s: float, ids: "SpanContext", *, cancelled: bool
    ) -> RequestRecord:
        failure, route = self.failure, self.route
        call = self.calls[-1] if self.calls else _NO_CALL
        outcome: dict[str, Any] = {"status": self.status}
        if failure:
            outcome = {
                **RequestRecord.verdict_fields(verdict_of(failure)),
                "status": self.status or failure.status,
                "should_retry": failure.should_retry,
                "sentence": scrub(failure.sentence),
                "basis": failure.basis,
                "source": call.source or self.source,
                "transport_code": call.transport_code,
                "detail": failure.detail and scrub(failure.detail),
            }
        elif cancelled:
            outcome["cancelled"] = True
        return RequestRecord(
            self.id,
            started_at,
            duration_s,
            f"{ids.trace_id:032x}" if ids.trace_id else None,
            f"{ids.span_id:016x}" if ids.span_id else None,
            route=route.path if route else None,
            inference=bool(route and route.operation),
            operation=route.operation if route else None,
            account_id=self.account_id,
            key_id=self.key_id,
            connection=call.connection or self.connection,
            own_key=self.own_key,
            model=self.model,
            stream=self.asks_for_stream,
            body_bytes=self.body_bytes or None,
            attempt=self.attempt,
            client_request_id=self.client_request_id,
            upstream_request_id=call.request_id,
            upstream_status=call.status,
            input_tokens=call.input_tokens,
            output_tokens=call.output_tokens,
            calls=tuple(self.calls),
            **outcome,
        )


current_work = cast("ContextVar[Work | None]", work_context)


def account_id_for(given: object) -> str:
    """An e-mail address may not be in telemetry, and blanking it would merge all such accounts."""
    text = str(given)
    if scrub_emails(text) == text:
        return text
    return "email_" + hashlib.sha256(text.lower().encode(errors="replace")).hexdigest()[:16]


def set_account(
    id: str, *, own_key: bool = False, trialing: bool = False, limit_usd: float | None = None
) -> None:
    """Say whose request or job is being served. Outside both, it only warns, once.

    `own_key` says that the upstream key is this account's alone, so that a spent quota is its
    allowance and not your bill. `trialing` and `limit_usd` word that sentence and its event.
    """
    if limit_usd is not None and not 0 <= (limit_usd := float(limit_usd)) < math.inf:
        raise ValueError("limit_usd is an amount of dollars, zero or more.")
    if work := current_work.get():
        work.account_id, work.own_key = account_id_for(id), bool(own_key)
        work.plan = Plan(bool(trialing), limit_usd)
    elif RUNTIME.is_due("set_account outside work", every_s=math.inf):
        warn(
            "tellwhy.set_account was called outside a request or a job, so it did nothing. Use "
            "tellwhy.instrument(app) or a middleware, or wrap the code in tellwhy.job(name)."
        )
