"""The error that a span shows, and the evidence that it makes. `judge` gives the verdict."""

import re
from collections.abc import Container, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Literal, NamedTuple

from tellwhy import Cause, Code, Diagnosis, Rule, Scope
from tellwhy._internal import REASONS, Evidence, Verdict, diagnose_text, judge
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.values import Attributes, is_true, name_in, number_in, text_of
from tellwhy_services.store.rows import Row

Origin = Literal["provider", "admission", "service"]

CODES = frozenset(Code)
_CAUSES = frozenset(Cause)
_SCOPES = frozenset(Scope)
_BASES = ("field", "wording", "status")
_FAULTS = ("customer", "operator", "upstream")
# LiteLLM puts either the provider's status or its code in these.
_CODE_ATTRIBUTES = ("litellm.provider.error.code", "error.code")
_STATUS_IN_TEXT = re.compile(r"""(?:^(?=\d+ )|code:? |status:? |error ['"]|HTTP )([45]\d\d)\b""")
# The AI SDK records no status, and has only its reason phrase for a response with no error in it.
_STATUS_OF_PHRASE = {status.phrase: status.value for status in HTTPStatus if status >= 400}
_SDK_ERROR = re.compile(
    r"(?:openai|anthropic|litellm\.exceptions|google\.genai)\.(?!Budget)|AI_(?:API|Retry)"
)
_HTTP_CLIENT_ERROR = re.compile(r"(?:httpx2?|requests|aiohttp)\.")
_CANCELLATION = re.compile(
    r"(?:CancelledError|GeneratorExit|ClientDisconnect|AbortError|ResponseAborted"
    r"|ClientAbortException|OperationCanceledException)$"
)
_AMOUNT = re.compile(r"\d{1,15}(?:\.\d+)?")
_OPAQUE_ID = re.compile(
    r"(?<![A-Za-z\d])(?=(?:[A-Za-z]*+\d){3})[A-Za-z\d]{20,}"
    r"|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
)


class SpanError(NamedTuple):
    """`status` is 400 or more, or None. `type` is an exception's class, or empty."""

    status: int | None = None
    type: str = ""
    message: str = ""
    # The provider's own, such as `insufficient_quota`.
    code: str | None = None

    @property
    def detail(self) -> str | None:
        """In the gateway's form, where only the provider's own words follow `status N: `."""
        if not self.status:
            return text_of(self.message or self.type)
        said = re.sub(rf"^(?:Error code: )?{self.status}(?: - | |$)", "", self.message)
        rest = f": {said}" if said else f", with no message{self.type and f' ({self.type})'}"
        return text_of(f"status {self.status}{rest}")

    @property
    def is_from_sdk(self) -> bool:
        return bool(_SDK_ERROR.match(self.type))

    @property
    def is_from_http_client(self) -> bool:
        return bool(_HTTP_CLIENT_ERROR.match(self.type))

    @property
    def is_cancellation(self) -> bool:
        return bool(_CANCELLATION.search(self.type)) or self.message.endswith("context canceled")


def error_of(span: Row) -> SpanError:
    attributes = span["attributes"]
    # Found by its attributes, because some of Grafana's downloads drop the names of events.
    events = (event["attributes"] for event in reversed(span["events"] or ()))
    exception = next(
        (one for one in events if "exception.type" in one or "exception.message" in one), attributes
    )
    message = text_of(
        attributes.get(names.ERROR_DETAIL)
        or attributes.get("error.message")
        or exception.get("exception.message")
        or span["status_message"]
        or attributes.get("langfuse.observation.status_message")
    )
    kind = name_in(exception, "exception.type") or name_in(attributes, names.ERROR_TYPE) or ""
    if kind.isdecimal() or kind in CODES:
        kind, message = "", None if message == kind else message
    code = name_in(attributes, *_CODE_ATTRIBUTES) or ""
    status = number_in(attributes, *_CODE_ATTRIBUTES, "http.response.status_code")
    error = SpanError(status, kind, message or "", code if code.isidentifier() else None)
    if not 400 <= (error.status or 0) < 600:
        error = error._replace(status=None)
    if error.message in _STATUS_OF_PHRASE:
        return SpanError(error.status or _STATUS_OF_PHRASE[error.message], kind)
    # On a server span the attribute is the service's status, and the text has the provider's.
    is_relayed = error.is_from_sdk or error.is_from_http_client or (error.status or 500) >= 500
    if not error.status or (span["kind"] == "server" and is_relayed):
        if said := _STATUS_IN_TEXT.search(error.message):
            return error._replace(status=int(said[1]))
    return error


def states_verdict(attributes: Attributes) -> bool:
    """Whether the service has said with our attributes that this failed."""
    if names.ERROR_CODE not in attributes and names.ERROR_CAUSE not in attributes:
        return False
    return bool(
        _one_of(attributes, names.ERROR_CODE, CODES)
        or _one_of(attributes, names.ERROR_CAUSE, _CAUSES)
    )


class Judge:
    """Gathers the evidence of a span's error, under the operator's own diagnosis rules."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._diagnose = lru_cache(1024)(self._diagnose_uncached)

    def diagnosis(self, error: SpanError, model: str | None) -> Diagnosis:
        # An incident repeats one error with a new id each time, and no built-in rule reads ids.
        if not (self._rules or _OPAQUE_ID.search(model or "")):
            error = error._replace(message=_OPAQUE_ID.sub("0a0", error.message))
        return self._diagnose(error, model)

    def verdict(
        self,
        origin: Origin,
        error: SpanError | None,
        *,
        stated: Attributes,
        own_key: bool = False,
        model: str | None = None,
        key_budget: object = None,
    ) -> tuple[Verdict, str | None]:
        """With the transport's error code. What `stated` says in our attributes is believed.

        `key_budget` is the limit of the caller's key at LiteLLM.
        """
        reason = _one_of(stated, names.ERROR_REASON, REASONS)
        diagnosis = self.diagnosis(error, model) if error and not reason else None
        transport_code = name_in(stated, names.ERROR_TRANSPORT_CODE) or (
            diagnosis.transport_code if diagnosis else None
        )
        evidence = Evidence(
            origin,
            diagnosis,
            error.status if error else None,
            "own" if own_key else "shared",
            code=_one_of(stated, names.ERROR_CODE, CODES),
            cause=_one_of(stated, names.ERROR_CAUSE, _CAUSES),
            reason=reason,
            transport_code=transport_code,
            # Old versions of LiteLLM name no key, but a budget of this key's size stops no other.
            others_served=bool(error and _names_amount(error.message, key_budget)),
        )
        verdict = judge(evidence)
        return _as_stated(verdict, stated) if reason else verdict, transport_code

    def _diagnose_uncached(self, error: SpanError, model: str | None) -> Diagnosis:
        return diagnose_text(
            error.message, error.code or error.type, error.status, rules=self._rules, model=model
        )


def _names_amount(message: str, amount: object) -> bool:
    return type(amount) in (int, float) and amount in {*map(float, _AMOUNT.findall(message))}


def _as_stated(verdict: Verdict, stated: Attributes) -> Verdict:
    """Our library sends its whole verdict, which rests on more evidence than its span holds."""
    return verdict._replace(
        fault=_one_of(stated, names.ERROR_FAULT, _FAULTS) or verdict.fault,
        lasting=is_true(stated.get(names.ERROR_LASTING, verdict.lasting)),
        scope=Scope(_one_of(stated, names.ERROR_SCOPE, _SCOPES) or verdict.scope),
        basis=_one_of(stated, names.ERROR_BASIS, _BASES),
    )


def _one_of(attributes: Attributes, key: str, known: Container[str]) -> Any:
    value = attributes.get(key)
    return value if type(value) is str and value in known else None
