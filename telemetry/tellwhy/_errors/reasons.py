"""The one table of reasons: each one's cause, reach, wording, advice and whose fault it is."""

from enum import StrEnum
from typing import NamedTuple, Self

from tellwhy._errors.codes import Cause, Code, Scope
from tellwhy._errors.codes import Fault as Fault


class _Row(NamedTuple):
    name: str
    cause: Cause | None
    scope: Scope
    fault: Fault
    entry: str
    lasting: bool
    summary: str
    advice: str


class AnyReason(StrEnum):
    """A row of the table.

    `entry` names the catalogue's words for the customer; for an upstream's failure, the verdict
    decides whether they apply. `summary` and `advice` are for the operator. A `lasting` failure
    does not pass until a person acts or a period ends.
    """

    scope: Scope
    fault: Fault
    entry: str
    lasting: bool
    summary: str
    advice: str

    def __new__(cls, name: str, *_: object) -> Self:
        reason = str.__new__(cls, name)
        reason._value_ = name
        return reason

    def __init__(self, *row: object) -> None:
        vars(self).update(zip(_Row._fields[1:], row[1:], strict=True))


def _quota(
    name: str, scope: Scope, summary: str, advice: str, entry: str = "allowance_exhausted"
) -> _Row:
    return _Row(name, Cause.QUOTA, scope, "operator", entry, True, summary, advice)


def _credential(name: str, scope: Scope, summary: str, advice: str) -> _Row:
    entry = "upstream_refused"
    return _Row(name, Cause.CREDENTIAL, scope, "operator", entry, True, summary, advice)


def _rate(name: str, scope: Scope, fault: Fault, summary: str, advice: str) -> _Row:
    return _Row(name, Cause.RATE, scope, fault, "rate_limited", False, summary, advice)


def _request(name: str, summary: str, advice: str, entry: str | None = None) -> _Row:
    return _Row(
        name, Cause.REQUEST, Scope.REQUEST, "customer", entry or name, False, summary, advice
    )


def _outage(name: str, scope: Scope, fault: Fault, summary: str, advice: str) -> _Row:
    return _Row(name, Cause.OUTAGE, scope, fault, "upstream_unavailable", False, summary, advice)


def _misconfigured(name: str, summary: str, advice: str) -> _Row:
    entry = "upstream_refused"
    return _Row(name, Cause.OUTAGE, Scope.UNKNOWN, "operator", entry, True, summary, advice)


def _not_admitted(name: str, summary: str, advice: str, entry: str | None = None) -> _Row:
    return _Row(name, None, Scope.KEY, "customer", entry or name, True, summary, advice)


_CALLER = "Nothing on your side: the caller must"
_ONCE_PAID = "Once the customer has paid: `tellwhy accounts set ACCOUNT --status active`."


class Reason(AnyReason):
    """What an upstream's error means. Each has one `cause`, and the `scope` that it usually has."""

    cause: Cause

    NO_BALANCE = _quota(
        "no_balance",
        Scope.BALANCE,
        "The balance at the provider is empty",
        "Top up the account at the provider.",
    )
    KEY_CAP = _quota(
        "key_cap",
        Scope.KEY,
        "The upstream key reached its spending limit",
        "Raise the key's spending limit at the provider.",
    )
    DAILY_CAP = _quota(
        "daily_cap",
        Scope.MODEL,
        "The daily quota at the provider is spent",
        "Wait for the daily reset, or raise the quota at the provider.",
        entry="allowance_daily",
    )
    WEEKLY_CAP = _quota(
        "weekly_cap",
        Scope.MODEL,
        "The weekly quota at the provider is spent",
        "Wait for the weekly reset, or raise the quota at the provider.",
        entry="allowance_weekly",
    )
    QUOTA_SPENT = _quota(
        "quota_spent",
        Scope.UNKNOWN,
        "The quota at the provider is spent",
        "Check the balance and the quotas at the provider.",
    )
    SHARED_BUDGET = _quota(
        "shared_budget",
        Scope.BALANCE,
        "A budget that the upstream's keys share is spent",
        "Raise that budget in the upstream gateway. It is not one customer's.",
        entry="upstream_refused",
    )

    THROTTLED = _rate(
        "throttled",
        Scope.MODEL,
        "upstream",
        "The provider's rate limit was reached",
        "It passes. If it keeps coming, ask for a higher limit or add a connection.",
    )

    BAD_KEY = _credential(
        "bad_key",
        Scope.KEY,
        "The provider refuses the upstream key",
        "Check the key in the connection's api_key_env, or the one that the service uses.",
    )
    ACCOUNT_BLOCKED = _credential(
        "account_blocked",
        Scope.KEY,
        "The account at the provider is blocked",
        "Ask the provider why the account is suspended.",
    )
    REGION_BLOCKED = _credential(
        "region_blocked",
        Scope.UNKNOWN,
        "The provider does not serve this region",
        "Check which regions the provider serves, and where the gateway calls from.",
    )
    FORBIDDEN = _credential(
        "forbidden",
        Scope.UNKNOWN,
        "The upstream forbids the call",
        "Check the key's permissions at the provider, and any firewall in front of it.",
    )

    UNPARSEABLE = _request(
        "unparseable", "The request body is not a JSON object", f"{_CALLER} send one JSON object."
    )
    TOO_LARGE = _request("too_large", "The request is too large", f"{_CALLER} send less at once.")
    CONTEXT_TOO_LONG = _request(
        "context_too_long",
        "The prompt is too long for the model",
        f"{_CALLER} shorten the prompt or choose a larger model.",
    )
    UNKNOWN_MODEL = _request(
        "unknown_model",
        "The model is unknown",
        "If the model should exist, check the connections' models and base_url.",
    )
    CONTENT_REFUSED = _request(
        "content_refused", "The content was refused", f"{_CALLER} change the content."
    )
    INVALID_PARAMETER = _request(
        "invalid_parameter",
        "A parameter is missing or invalid",
        f"{_CALLER} correct the parameter.",
    )
    UNKNOWN_ROUTE = _request(
        "unknown_route",
        "There is no such route",
        "Check the caller's base URL, and the connections' protocols.",
    )
    BAD_REQUEST = _request(
        "bad_request",
        "The upstream rejected the request",
        "Read the detail. If every request gets this, check base_url.",
    )

    OVERLOADED = _outage(
        "overloaded",
        Scope.MODEL,
        "upstream",
        "The provider is overloaded",
        "Check the provider's status page. A second connection, if you have one, takes over.",
    )
    TIMEOUT = _outage(
        "timeout",
        Scope.UNKNOWN,
        "upstream",
        "The upstream timed out",
        "Check the provider's status page and gateway.timeout_s.",
    )
    UNREACHABLE = _outage(
        "unreachable",
        Scope.UNKNOWN,
        "upstream",
        "The upstream cannot be reached",
        "Check base_url and the network between the gateway and the upstream.",
    )
    UNUSABLE_RESPONSE = _outage(
        "unusable_response",
        Scope.UNKNOWN,
        "upstream",
        "The upstream's answer is not usable",
        "Check that base_url is the provider's API, usually ending in /v1.",
    )
    BROKEN_STREAM = _outage(
        "broken_stream",
        Scope.UNKNOWN,
        "upstream",
        "The upstream's stream broke off",
        "Check the upstream's log, and any proxy that buffers or times out streams.",
    )
    SERVER_ERROR = _outage(
        "server_error",
        Scope.UNKNOWN,
        "upstream",
        "The upstream had a server error",
        "Check the provider's status page, and quote its request id to its support.",
    )


class GatewayReason(AnyReason):
    """What only a gateway can know. No single error means one of these, so no rule gives them."""

    cause: Cause | None

    MISSING_KEY = _not_admitted(
        "missing_key",
        "The request has no API key",
        f"{_CALLER} send its key as `Authorization: Bearer ...`.",
        entry="key_invalid",
    )
    UNKNOWN_KEY = _not_admitted(
        "unknown_key",
        "The API key is not recognised",
        "The key is mistyped or removed. `tellwhy accounts rotate` makes one.",
        entry="key_invalid",
    )
    ROTATED_KEY = _not_admitted(
        "rotated_key",
        "The caller still uses a key that was replaced",
        "Tell the customer that something of theirs still has the old key.",
        entry="key_invalid",
    )
    SUBSCRIPTION_PAST_DUE = _not_admitted(
        "subscription_past_due", "The subscription is past due", _ONCE_PAID
    )
    SUBSCRIPTION_CANCELLED = _not_admitted(
        "subscription_cancelled", "The subscription is cancelled", _ONCE_PAID
    )
    SUBSCRIPTION_INACTIVE = _not_admitted(
        "subscription_inactive", "The subscription is not active", _ONCE_PAID
    )

    ACCOUNT_RATE_LIMIT = _rate(
        "account_rate_limit",
        Scope.KEY,
        "customer",
        "The account is over its rate limit",
        "If that is too low, raise the account's rate limit or gateway.rate_limit.",
    )
    SLOW_CLIENT = _request(
        "slow_client",
        "The caller sent its request too slowly",
        f"{_CALLER} send its request within gateway.client_timeout_s.",
        entry="unparseable",
    )
    UNKNOWN_RESPONSE = _request(
        "unknown_response",
        "The account has no stored response with this id",
        "The response is another account's, was not stored, or is over 30 days old.",
    )

    OVER_CAPACITY = _outage(
        "over_capacity",
        Scope.REQUEST,
        "operator",
        "The gateway is full",
        "Raise gateway.max_requests and the limit on open files, or add workers or replicas.",
    )
    STORE_UNAVAILABLE = _outage(
        "store_unavailable",
        Scope.REQUEST,
        "operator",
        "The gateway could not use its store",
        "Check the database. `tellwhy doctor` tries it.",
    )
    SHUTDOWN = _outage(
        "shutdown",
        Scope.REQUEST,
        "operator",
        "The gateway stopped during the request",
        "The gateway stopped before this request ended. Raise gateway.grace_s.",
    )
    CRASH = _outage(
        "crash",
        Scope.REQUEST,
        "operator",
        "The service crashed on this request",
        "This is a fault in the service. Its log line has the traceback.",
    )
    NOT_ANSWERING = _outage(
        "not_answering",
        Scope.UNKNOWN,
        "upstream",
        "The connection is not answering, and callers give up on it",
        "It accepts calls and sends no output. Check the server's load, and any proxy before it.",
    )

    WRONG_PATH = _misconfigured(
        "wrong_path",
        "The upstream does not have this route",
        "Check the path in base_url, and the connection's protocols. `tellwhy doctor` tries them.",
    )
    REFUSES_EVERYONE = _misconfigured(
        "refuses_everyone",
        "The upstream calls every account's request bad",
        "Several accounts get the same refusal and nobody is served. Read the detail, and check "
        "the key and the account at the provider.",
    )
    UNREADABLE_UPSTREAM_KEY = _credential(
        "unreadable_upstream_key",
        Scope.KEY,
        "The account's upstream key cannot be decrypted",
        "Restore TELLWHY_SECRET_KEY, or set the upstream key again.",
    )
    UNKNOWN_CONNECTION = _credential(
        "unknown_connection",
        Scope.KEY,
        "The account's connection is not in the config",
        "Put the account's connection back in the config, or give it another.",
    )


REASONS: dict[str, Reason | GatewayReason] = {
    reason.value: reason for table in (Reason, GatewayReason) for reason in table
}


class _Transport(NamedTuple):
    """A network failure says more than its reason does."""

    fault: Fault
    summary: str
    advice: str


_TRANSPORT = {
    "ECONNREFUSED": _Transport(
        "upstream",
        "The upstream refused the connection",
        "Check the port in base_url, and that the server is running.",
    ),
    "ENOTFOUND": _Transport(
        "operator",
        "The upstream's host name does not resolve",
        "Check the host name in base_url: it does not resolve.",
    ),
    "EAI_AGAIN": _Transport(
        "operator",
        "The DNS resolver did not answer",
        "Check this machine's DNS resolver, then the host name in base_url.",
    ),
    "ETIMEDOUT": _Transport(
        "upstream",
        "The upstream did not answer in time",
        "Check the firewall and the route to the host. If it connects but stays silent, check "
        "the server's load and gateway.timeout_s.",
    ),
    "EHOSTUNREACH": _Transport(
        "upstream",
        "There is no route to the upstream's host",
        "Check the address in base_url, the route to it and the firewall.",
    ),
    "ENETUNREACH": _Transport(
        "upstream",
        "The upstream's network cannot be reached",
        "Check this machine's network and the firewall.",
    ),
    "ECONNRESET": _Transport(
        "upstream",
        "The connection to the upstream was cut",
        "The connection was cut. Check the server's log, and any proxy's idle timeout.",
    ),
    "EPIPE": _Transport(
        "upstream",
        "The upstream closed the connection during the upload",
        "The server closed during the upload. Check its limit on request size, and its log.",
    ),
    "EPROXY": _Transport(
        "operator",
        "The proxy did not reach the upstream",
        "Check the proxy in HTTPS_PROXY or HTTP_PROXY, or exempt the host in NO_PROXY.",
    ),
    "EMFILE": _Transport(
        "operator",
        "The gateway has run out of open files",
        "The gateway has run out of file descriptors. Raise its limit on open files.",
    ),
    "WRONG_VERSION_NUMBER": _Transport(
        "operator",
        "The upstream's port does not speak TLS",
        "The port does not speak TLS. Check the port, or use http://.",
    ),
}
_CERTIFICATE = _Transport(
    "upstream",
    "The upstream's certificate is not trusted",
    "Check the upstream's certificate: its dates, its host name and who signed it. "
    "To trust a private authority, set SSL_CERT_FILE.",
)
_ADVICE_FOR_OWN_KEY: dict[str | None, str] = {
    Reason.KEY_CAP: (
        "To give the account more, raise its key's limit at the provider. It works at once."
    ),
    Reason.BAD_KEY: (
        "The provider refuses this account's own key. If you hold that key for the account, "
        "replace it: `tellwhy accounts set ACCOUNT --upstream-key-env VARIABLE`."
    ),
}
# Another service may name a cause and no reason.
_SUMMARY_OF_CAUSE: dict[str | None, str] = {
    Cause.QUOTA: "An allowance or a balance is spent",
    Cause.RATE: "A rate limit was reached",
    Cause.CREDENTIAL: "A key was refused",
    Cause.REQUEST: "The request cannot be served as it was sent",
    Cause.OUTAGE: "The upstream is unavailable",
}


def summarise(reason: str | None, cause: str | None, transport_code: str | None = None) -> str:
    row = _row(reason, transport_code)
    return row.summary if row else _SUMMARY_OF_CAUSE.get(cause, "The request failed")


def what_to_check(
    reason: str | None, transport_code: str | None = None, *, own_key: bool = False
) -> str | None:
    if own_key and reason in _ADVICE_FOR_OWN_KEY:
        return _ADVICE_FOR_OWN_KEY[reason]
    row = _row(reason, transport_code)
    return row.advice if row else None


def whose_fault(
    code: str | None, cause: str | None, reason: str | None, transport_code: str | None = None
) -> Fault | None:
    if code is None:
        return None
    # A spent quota is the customer's once it is told as their allowance.
    if code not in (Code.RATE_LIMITED, Code.UPSTREAM_UNAVAILABLE):
        return "customer"
    if row := _row(reason, transport_code):
        return row.fault
    return "operator" if cause in (Cause.QUOTA, Cause.CREDENTIAL) else "upstream"


def _row(reason: str | None, transport_code: str | None) -> _Transport | AnyReason | None:
    code = transport_code or ""
    if "CERT" in code or "SIGNATURE" in code:
        return _CERTIFICATE
    return _TRANSPORT.get(code) or REASONS.get(reason or "")
