"""The one function that says whose fault a failure is, whether it lasts, and how far it reaches."""

from typing import Literal, NamedTuple

from tellwhy._diagnosis.result import Diagnosis
from tellwhy._errors.catalogue import ENTRIES
from tellwhy._errors.codes import Cause, Code, Fault, Scope, Verdict
from tellwhy._errors.reasons import REASONS, GatewayReason, Reason

_AnyReason = Reason | GatewayReason


class Evidence(NamedTuple):
    """What is known of one failure.

    `origin` is where it arose:

    - `provider`: a model call failed, as `diagnosis` says.
    - `admission`: a gateway refused the caller without calling anyone. Ours gives the `reason`,
      and another gateway's refusal has a `diagnosis`.
    - `service`: the service failed by itself. Unless it states a `code` or a `cause`, it crashed.

    A stated `code`, `cause` or `reason` is believed. A `diagnosis` then fills in only what agrees.
    """

    origin: Literal["provider", "admission", "service"]
    diagnosis: Diagnosis | None = None
    # The provider's HTTP status.
    status: int | None = None
    # Whose key the provider saw: the operator's, one that is the account's alone, or the caller's.
    key: Literal["shared", "own", "forwarded"] = "shared"
    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    transport_code: str | None = None

    # The upstream is a gateway, so an error that it relays is about its keys and not ours.
    router: bool = False
    # Accounts' own keys spend the operator's balance.
    shared_balance: bool = False
    # The path has the id of something that the upstream stores.
    names_stored: bool = False
    # This route has just served another account or another model.
    route_works: bool = False
    # Other accounts have met this same error, and nobody was served in between.
    met_by_others: bool = False
    # Another account has been served since this one first met this error.
    others_served: bool = False
    # The caller's retry would go to another connection.
    has_alternative: bool = False


_OUR_SIDE = "upstream_refused"
_LASTING_CODES = (Code.ALLOWANCE_EXHAUSTED, Code.KEY_INVALID, Code.SUBSCRIPTION_INACTIVE)
# Every other code tells the customer that the next step is theirs.
_CODES_OF_ANY_FAULT = (Code.RATE_LIMITED, Code.UPSTREAM_UNAVAILABLE)
# Network errors that come from the operator's own config or machine.
_LOCAL_TRANSPORT_CODES = ("ENOTFOUND", "EAI_AGAIN", "EPROXY", "WRONG_VERSION_NUMBER")
_OUT_OF_FILES = ("EMFILE", "ENFILE")
# A misconfigured upstream gives these for every request. Others show that it read this one.
_UNSPECIFIC = (Reason.BAD_REQUEST, Reason.UNPARSEABLE)
# What a code means when a service states nothing else.
_MEANING_OF_CODE: dict[Code, Cause | GatewayReason | None] = {
    Code.ALLOWANCE_EXHAUSTED: Cause.QUOTA,
    Code.KEY_INVALID: GatewayReason.UNKNOWN_KEY,
    Code.SUBSCRIPTION_INACTIVE: GatewayReason.SUBSCRIPTION_INACTIVE,
    Code.RATE_LIMITED: Cause.RATE,
    Code.BAD_REQUEST: Cause.REQUEST,
    Code.UPSTREAM_UNAVAILABLE: None,
}
_ENTRY_OF_CAUSE = {
    Cause.QUOTA: "allowance_exhausted",
    Cause.CREDENTIAL: _OUR_SIDE,
    Cause.RATE: "rate_limited",
    Cause.REQUEST: "bad_request",
    Cause.OUTAGE: "upstream_unavailable",
}


class _Finding(NamedTuple):
    """What happened, before it is known whose fault that is."""

    cause: Cause | None
    reason: _AnyReason | None
    scope: Scope
    basis: str | None = None


def judge(evidence: Evidence) -> Verdict:
    found = _find(evidence)
    entry = _entry(evidence, found)
    if evidence.code and ENTRIES[entry].code != evidence.code:
        needs_a_person = found.cause in (Cause.QUOTA, Cause.CREDENTIAL)
        is_ours = needs_a_person and evidence.code == Code.UPSTREAM_UNAVAILABLE
        entry = _OUR_SIDE if is_ours else Code(evidence.code).value
    if entry == _OUR_SIDE and evidence.has_alternative:
        entry = "upstream_unavailable"
    code = ENTRIES[entry].code
    lasting = code in _LASTING_CODES or entry == _OUR_SIDE
    fault = _fault(evidence, found) if code in _CODES_OF_ANY_FAULT else "customer"
    return Verdict(code, found.cause, found.reason, fault, lasting, found.scope, entry, found.basis)


def _find(evidence: Evidence) -> _Finding:
    diagnosis = evidence.diagnosis
    if reason := REASONS.get(evidence.reason or ""):
        return _known(reason)
    meaning = _MEANING_OF_CODE[Code(evidence.code)] if evidence.code else None
    stated = Cause(evidence.cause) if evidence.cause else meaning
    if isinstance(stated, GatewayReason):
        return _known(stated)
    if diagnosis and stated in (None, diagnosis.cause):
        if evidence.origin != "service" or stated or evidence.code:
            return _diagnosed(evidence, diagnosis)
    if stated or evidence.code:
        return _Finding(stated, None, Scope.REQUEST if stated is Cause.REQUEST else Scope.UNKNOWN)
    return _known(GatewayReason.CRASH if evidence.origin == "service" else Reason.SERVER_ERROR)


def _diagnosed(evidence: Evidence, diagnosis: Diagnosis) -> _Finding:
    """The diagnosis, unless what is known of the route says more than the error's words."""
    reason, scope = diagnosis.reason, diagnosis.scope
    if diagnosis.transport_code in _OUT_OF_FILES:
        return _known(GatewayReason.OVER_CAPACITY)
    if evidence.origin == "admission" and not diagnosis.relayed:
        if reason is Reason.BAD_KEY:
            return _known(GatewayReason.UNKNOWN_KEY, diagnosis.basis)
        if reason is Reason.THROTTLED:
            return _known(GatewayReason.ACCOUNT_RATE_LIMIT, diagnosis.basis)
    if evidence.names_stored and evidence.status == 404:
        return _known(GatewayReason.UNKNOWN_RESPONSE)
    if _is_relayed(evidence):
        # The router answered, so its route exists and its other models may be well.
        reason = Reason.UNKNOWN_MODEL if reason is Reason.UNKNOWN_ROUTE else reason
        scope = Scope.REQUEST if scope is Scope.REQUEST else Scope.MODEL
    is_bare_refusal = evidence.status in (405, 501) and diagnosis.basis == "status"
    if evidence.origin == "provider" and (reason is Reason.UNKNOWN_ROUTE or is_bare_refusal):
        # The service chose the provider's path, and its customer did not.
        return _known(Reason.BAD_REQUEST if evidence.route_works else GatewayReason.WRONG_PATH)
    if evidence.met_by_others and reason in _UNSPECIFIC and "parameter" not in diagnosis.facts:
        return _known(GatewayReason.REFUSES_EVERYONE)
    if reason in (Reason.KEY_CAP, Reason.SHARED_BUDGET) and scope is Scope.UNKNOWN:
        # The error does not say whose budget it is, so what other keys meet does.
        if evidence.met_by_others or evidence.others_served:
            return _known(Reason.SHARED_BUDGET if evidence.met_by_others else Reason.KEY_CAP)
    if reason.cause is Cause.QUOTA and (diagnosis.status or 0) >= 500:
        # Words alone may be about the server's own resources, so no customer is told to pay.
        if diagnosis.basis != "field" and _key(evidence) != "shared":
            return _known(Reason.SERVER_ERROR, "conflict")
    return _Finding(reason.cause, reason, scope, diagnosis.basis)


def _known(reason: _AnyReason, basis: str | None = None) -> _Finding:
    return _Finding(reason.cause, reason, reason.scope, basis)


def _entry(evidence: Evidence, found: _Finding) -> str:
    """The catalogue's entry. A spent quota or a refused key is told only to whoever holds it."""
    cause, reason = found.cause, found.reason
    entry = reason.entry if reason else _ENTRY_OF_CAUSE[cause or Cause.OUTAGE]
    if cause not in (Cause.QUOTA, Cause.CREDENTIAL) or isinstance(reason, GatewayReason):
        return entry
    key = _key(evidence)
    is_balance = found.scope is Scope.BALANCE or reason is Reason.NO_BALANCE
    if key == "shared" or _is_relayed(evidence) or (evidence.shared_balance and is_balance):
        return _OUR_SIDE
    if cause is Cause.QUOTA or key == "own" or reason is Reason.REGION_BLOCKED:
        return entry
    if found.scope in (Scope.MODEL, Scope.REQUEST):
        return "unknown_model"
    return "key_blocked" if reason in (Reason.ACCOUNT_BLOCKED, Reason.FORBIDDEN) else "key_invalid"


def _key(evidence: Evidence) -> str:
    """At a gateway's own admission, the key is the caller's."""
    return "forwarded" if evidence.origin == "admission" else evidence.key


def _is_relayed(evidence: Evidence) -> bool:
    from_a_gateway = evidence.router or evidence.origin == "admission"
    return from_a_gateway and evidence.diagnosis is not None and evidence.diagnosis.relayed


def _fault(evidence: Evidence, found: _Finding) -> Fault:
    diagnosis = evidence.diagnosis
    transport_code = evidence.transport_code or (diagnosis and diagnosis.transport_code)
    if transport_code in _LOCAL_TRANSPORT_CODES:
        return "operator"
    if found.reason:
        return found.reason.fault
    return "operator" if found.cause in (Cause.QUOTA, Cause.CREDENTIAL) else "upstream"
