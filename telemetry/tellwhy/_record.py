"""The record of one piece of work, and of the model calls that it made."""

from typing import Any, Literal

from msgspec import Struct

from tellwhy._errors.codes import Verdict


class Call(Struct, frozen=True, gc=False, omit_defaults=True):
    """One attempt at a provider. A failed one has a `verdict`, even if a retry made up for it."""

    # When it began, in Unix seconds.
    time: float
    duration_s: float = 0.0
    # `abandoned` is a call that its caller gave up on.
    outcome: Literal["served", "failed", "abandoned"] = "served"
    connection: str | None = None
    model: str | None = None
    # OpenTelemetry's name, such as `chat`. None for a side call, such as a token count.
    operation: str | None = None
    own_key: bool = False
    stream: bool = False
    # From `time`. None where no output came, or where only the whole duration is known.
    first_output_s: float | None = None
    # How long the provider had been silent when the caller gave up.
    silent_s: float | None = None
    # The provider's own.
    status: int | None = None
    request_id: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    verdict: Verdict | None = None
    # Where a failure showed: `transport`, `response` or `stream`.
    source: str | None = None
    transport_code: str | None = None
    detail: str | None = None

    def makes_up_for(self, operation: str | None) -> bool:
        """For an earlier failure. An embedding or a ranking is no backup for another operation."""
        is_retrieval = self.operation in ("embeddings", "rerank")
        return self.outcome == "served" and (self.operation == operation or not is_retrieval)


class RequestRecord(Struct, frozen=True, gc=False):
    """A value, made once. Its text is scrubbed before it is put here.

    `code` is None for a success, and for work that its caller `cancelled`. `status` is the one
    that went out, so a broken stream has 200 and a code. `connection`, `model`, the tokens and the
    `upstream_` fields repeat the last call's, so that lists and searches need not read `calls`.
    """

    id: str
    time: float
    duration_s: float = 0.0
    trace_id: str | None = None
    # The work's own span.
    span_id: str | None = None
    # None for our gateway. A record that was made from received spans names their service.
    service: str | None = None
    # Loaded from a file, so it is history: it moves no metric and raises no alert.
    imported: bool = False
    # The route's pattern, or a job's name.
    route: str | None = None
    # False for work that says nothing of a customer's service, such as a list of models.
    inference: bool = True
    # That of the last call or, where none was made, of the route.
    operation: str | None = None
    account_id: str | None = None
    # Which of the account's keys the caller presented.
    key_id: str | None = None
    connection: str | None = None
    # Whether the call was paid with the account's own upstream key, stored or forwarded.
    own_key: bool = False
    model: str | None = None
    stream: bool = False
    body_bytes: int | None = None
    # From 0, where the caller's SDK tells it.
    attempt: int | None = None
    client_request_id: str | None = None
    upstream_request_id: str | None = None
    status: int | None = None
    upstream_status: int | None = None
    cancelled: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    # The verdict, as `verdict_fields` gives it.
    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    fault: str | None = None
    lasting: bool = False
    scope: str | None = None
    basis: str | None = None
    should_retry: bool | None = None
    sentence: str | None = None
    # Where it showed: `transport`, `response` or `stream`; with no call, `gateway` or `cooldown`.
    source: str | None = None
    transport_code: str | None = None
    detail: str | None = None
    calls: tuple[Call, ...] = ()

    @staticmethod
    def verdict_fields(verdict: Verdict) -> dict[str, Any]:
        return {
            "code": verdict.code.value,
            "cause": verdict.cause and verdict.cause.value,
            "reason": verdict.reason and str(verdict.reason),
            "fault": verdict.fault,
            "lasting": verdict.lasting,
            "scope": verdict.scope.value,
            "basis": verdict.basis,
            "should_retry": verdict.should_retry,
        }
