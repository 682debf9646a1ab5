"""What an operator is told of a failure: a summary, and what to check."""

import shlex
from typing import NamedTuple

from tellwhy import Cause, Reason
from tellwhy._internal import REASONS, GatewayReason


class _Advice(NamedTuple):
    """`anywhere` holds whoever made the call, and `in_gateway` follows it only for our gateway.

    Both may name the upstream's `{url}` and `{key}`, the `{sender}` of the call, and the
    `{account}` as a command's argument. Commands stand in backticks.
    """

    anywhere: str = ""
    in_gateway: str = ""


_CALLER = "Nothing on your side: the caller must"
_STATUS_PAGE = "Check the provider's status page"
_ONCE_PAID = _Advice(
    in_gateway="Once the customer has paid: `tellwhy accounts set {account} --status active`."
)

_FOR_REASON: dict[str | None, _Advice] = {
    Reason.NO_BALANCE: _Advice("Top up the account at the provider."),
    Reason.KEY_CAP: _Advice("Raise the key's spending limit at the provider."),
    Reason.DAILY_CAP: _Advice("Wait for the daily reset, or raise the quota at the provider."),
    Reason.WEEKLY_CAP: _Advice("Wait for the weekly reset, or raise the quota at the provider."),
    Reason.QUOTA_SPENT: _Advice("Check the balance and the quotas at the provider."),
    Reason.SHARED_BUDGET: _Advice("Raise that budget at the upstream. It is not one customer's."),
    Reason.THROTTLED: _Advice(
        "It passes. If it keeps coming, ask the provider for a higher limit.",
        "A second connection would take the overflow.",
    ),
    Reason.BAD_KEY: _Advice("Check {key}."),
    Reason.ACCOUNT_BLOCKED: _Advice("Ask the provider why the account is suspended."),
    Reason.REGION_BLOCKED: _Advice(
        "Check which regions the provider serves, and where {sender} calls from."
    ),
    Reason.FORBIDDEN: _Advice(
        "Check the key's permissions at the provider, and any firewall in front of it."
    ),
    Reason.UNPARSEABLE: _Advice(f"{_CALLER} send one JSON object."),
    Reason.TOO_LARGE: _Advice(f"{_CALLER} send less at once."),
    Reason.CONTEXT_TOO_LONG: _Advice(f"{_CALLER} shorten the prompt or choose a larger model."),
    Reason.UNKNOWN_MODEL: _Advice(
        "If the model should exist, check {url}, and whether the provider has retired it.",
        "A connection must list it in its models. An account with its own upstream key can use "
        "another connection only with allow_shared_keys.",
    ),
    Reason.CONTENT_REFUSED: _Advice(f"{_CALLER} change the content."),
    Reason.INVALID_PARAMETER: _Advice(f"{_CALLER} correct the parameter."),
    Reason.UNKNOWN_ROUTE: _Advice(
        "Check the caller's base URL.", "One of the connections must have the route's protocol."
    ),
    Reason.BAD_REQUEST: _Advice("Read the detail. If every request gets this, check {url}."),
    Reason.OVERLOADED: _Advice(
        f"{_STATUS_PAGE}.", "A second connection, if you have one, takes over."
    ),
    Reason.TIMEOUT: _Advice(f"{_STATUS_PAGE}, and the timeout.", "It is gateway.timeout_s."),
    Reason.UNREACHABLE: _Advice("Check {url}, and the network between {sender} and the upstream."),
    Reason.UNUSABLE_RESPONSE: _Advice(
        "Check that {url} is the provider's API, usually ending in /v1."
    ),
    Reason.BROKEN_STREAM: _Advice(
        "Check the upstream's log, and any proxy that buffers or times out streams."
    ),
    Reason.SERVER_ERROR: _Advice(f"{_STATUS_PAGE}, and quote its request id to its support."),
    GatewayReason.MISSING_KEY: _Advice(
        in_gateway=f"{_CALLER} send its key as `Authorization: Bearer ...`."
    ),
    GatewayReason.UNKNOWN_KEY: _Advice(
        "The caller's key is mistyped or removed.", "`tellwhy accounts rotate {account}` makes one."
    ),
    GatewayReason.ROTATED_KEY: _Advice(
        "Tell the customer that something of theirs still has the old key."
    ),
    GatewayReason.SUBSCRIPTION_PAST_DUE: _ONCE_PAID,
    GatewayReason.SUBSCRIPTION_CANCELLED: _ONCE_PAID,
    GatewayReason.SUBSCRIPTION_INACTIVE: _ONCE_PAID,
    GatewayReason.ACCOUNT_RATE_LIMIT: _Advice(
        "If the account's rate limit is too low, raise it.", "Its default is gateway.rate_limit."
    ),
    GatewayReason.SLOW_CLIENT: _Advice(
        in_gateway=f"{_CALLER} send its request within gateway.client_timeout_s."
    ),
    GatewayReason.UNKNOWN_RESPONSE: _Advice(
        "What the request names is another account's, was not stored, or has expired."
    ),
    GatewayReason.OVER_CAPACITY: _Advice(
        in_gateway="Raise gateway.max_requests and the limit on open files, or add workers or "
        "replicas."
    ),
    GatewayReason.STORE_UNAVAILABLE: _Advice("Check the database.", "`tellwhy doctor` tries it."),
    GatewayReason.SHUTDOWN: _Advice(
        in_gateway="The gateway stopped before this request ended. Raise gateway.grace_s."
    ),
    GatewayReason.CRASH: _Advice("This is a fault in the service. Its log line has the traceback."),
    GatewayReason.NOT_ANSWERING: _Advice(
        "It accepts calls and sends no output. Check the server's load, and any proxy before it."
    ),
    GatewayReason.WRONG_PATH: _Advice(
        "Check the path in {url}.",
        "Check the connection's protocols too. `tellwhy doctor` tries them.",
    ),
    GatewayReason.REFUSES_EVERYONE: _Advice(
        "Several accounts get the same refusal and nobody is served. Read the detail, and check "
        "the key and the account at the provider."
    ),
    GatewayReason.UNREADABLE_UPSTREAM_KEY: _Advice(
        in_gateway="Restore TELLWHY_SECRET_KEY, or set the upstream key again."
    ),
    GatewayReason.UNKNOWN_CONNECTION: _Advice(
        in_gateway="Put the account's connection back in the config, or give it another."
    ),
}
_FOR_OWN_KEY: dict[str | None, _Advice] = {
    Reason.KEY_CAP: _Advice(
        "To give the account more, raise its key's limit at the provider.", "It works at once."
    ),
    Reason.BAD_KEY: _Advice(
        "The provider refuses this account's own key.",
        "If you hold that key for the account, put a new one in the variable NEW_UPSTREAM_KEY and "
        "run `tellwhy accounts set {account} --upstream-key-env NEW_UPSTREAM_KEY`.",
    ),
}

# A network error's code says more than its reason does. Each row is a summary and its advice.
_TRANSPORT = {
    "ECONNREFUSED": (
        "The upstream refused the connection",
        _Advice("Check the port in {url}, and that the server is running."),
    ),
    "ENOTFOUND": (
        "The upstream's host name does not resolve",
        _Advice("Check the host name in {url}: it does not resolve."),
    ),
    "EAI_AGAIN": (
        "The DNS resolver did not answer",
        _Advice("Check this machine's DNS resolver, then the host name in {url}."),
    ),
    "ETIMEDOUT": (
        "The upstream did not answer in time",
        _Advice(
            "Check the firewall and the route to the host. If it connects but stays silent, check "
            "the server's load.",
            "The timeout is gateway.timeout_s.",
        ),
    ),
    "EHOSTUNREACH": (
        "There is no route to the upstream's host",
        _Advice("Check the host in {url}, the route to it and the firewall."),
    ),
    "ENETUNREACH": (
        "The upstream's network cannot be reached",
        _Advice("Check this machine's network and the firewall."),
    ),
    "ECONNRESET": (
        "The connection to the upstream was cut",
        _Advice("The connection was cut. Check the server's log, and any proxy's idle timeout."),
    ),
    "EPIPE": (
        "The upstream closed the connection during the upload",
        _Advice(
            "The server closed during the upload. Check its limit on request size, and its log."
        ),
    ),
    "EPROXY": (
        "The proxy did not reach the upstream",
        _Advice("Check the proxy in HTTPS_PROXY or HTTP_PROXY, or exempt the host in NO_PROXY."),
    ),
    "EMFILE": (
        "The process has run out of open files",
        _Advice("Raise the limit on open files of {sender}."),
    ),
    "WRONG_VERSION_NUMBER": (
        "The upstream's port does not speak TLS",
        _Advice("The port does not speak TLS. Check the port, or use http://."),
    ),
}
_CERTIFICATE = (
    "The upstream's certificate is not trusted",
    _Advice(
        "Check the upstream's certificate: its dates, its host name and who signed it. "
        "To trust a private authority, set SSL_CERT_FILE."
    ),
)
# Another service may name a cause and no reason.
_SUMMARY_OF_CAUSE: dict[str | None, str] = {
    Cause.QUOTA: "An allowance or a balance is spent",
    Cause.RATE: "A rate limit was reached",
    Cause.CREDENTIAL: "A key was refused",
    Cause.REQUEST: "The request cannot be served as it was sent",
    Cause.OUTAGE: "The upstream is unavailable",
}


def summarise(reason: str | None, cause: str | None, transport_code: str | None = None) -> str:
    if transport := _transport(transport_code):
        return transport[0]
    known = REASONS.get(reason or "")
    return known.summary if known else _SUMMARY_OF_CAUSE.get(cause, "The request failed")


def what_to_check(
    reason: str | None,
    transport_code: str | None = None,
    *,
    own_key: bool = False,
    connection: str | None = None,
    account: str | None = None,
    service: str | None = None,
    url: str | None = None,
) -> str | None:
    """For a call of our gateway, unless `service` names who else made it.

    `account` is what a command would be given, and `url` what to call the upstream's address.
    """
    transport = _transport(transport_code)
    advice = (own_key and _FOR_OWN_KEY.get(reason)) or (
        transport[1] if transport else _FOR_REASON.get(reason, _Advice())
    )
    if service:
        text = advice.anywhere
        key = f"the key with which {service} calls the provider"
        url = url or f"the address that {service} calls"
    else:
        text = f"{advice.anywhere} {advice.in_gateway}".strip()
        owner = f"connection {connection}" if connection else "the connection"
        key = f"the key in the api_key_env of {owner}"
        url = url or (f"the base_url of {owner}" if connection else "base_url")
    named = shlex.quote(account or "ACCOUNT")
    return text.format(url=url, key=key, sender=service or "the gateway", account=named) or None


def _transport(code: str | None) -> tuple[str, _Advice] | None:
    if code and ("CERT" in code or "SIGNATURE" in code):
        return _CERTIFICATE
    return _TRANSPORT.get(code or "")
