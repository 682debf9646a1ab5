"""A request's record in plain words: what happened, whose fault it is, and what to reply."""

from datetime import UTC, datetime

from tellwhy import Code
from tellwhy_services.queries.views import Fault

_BY_TRANSPORT_CODE = {
    "ECONNREFUSED": "The upstream refused the connection",
    "ENOTFOUND": "The upstream's host name does not resolve",
    "EAI_AGAIN": "The DNS resolver did not answer",
    "ETIMEDOUT": "The upstream did not answer in time",
    "ECONNRESET": "The connection to the upstream was cut",
}
_BY_REASON = {
    "no_balance": "The balance at the provider is empty",
    "key_cap": "The upstream key reached its spending limit",
    "daily_cap": "The daily quota at the provider is spent",
    "weekly_cap": "The weekly quota at the provider is spent",
    "quota_spent": "The quota at the provider is spent",
    "throttled": "The provider's rate limit was reached",
    "bad_key": "The provider refuses the upstream key",
    "account_blocked": "The account at the provider is blocked",
    "region_blocked": "The provider does not serve this region",
    "forbidden": "The upstream forbids the call",
    "unparseable": "The request body is not a JSON object",
    "too_large": "The request is too large",
    "context_too_long": "The prompt is too long for the model",
    "unknown_model": "The model is unknown",
    "content_refused": "The content was refused",
    "invalid_parameter": "A parameter is missing or invalid",
    "unknown_route": "There is no such route",
    "bad_request": "The upstream rejected the request",
    "overloaded": "The provider is overloaded",
    "timeout": "The upstream timed out",
    "unreachable": "The upstream cannot be reached",
    "unusable_response": "The upstream's answer is not usable",
    "broken_stream": "The upstream's stream broke off",
    "server_error": "The upstream had a server error",
    "missing_key": "The request has no API key",
    "unknown_key": "The API key is not recognised",
    "subscription_past_due": "The subscription is past due",
    "subscription_cancelled": "The subscription is cancelled",
    "subscription_inactive": "The subscription is not active",
    "account_rate_limit": "The account is over its rate limit",
    "over_capacity": "The gateway is full",
    "store_unavailable": "The gateway could not read its store",
    "unreadable_upstream_key": "The account's upstream key cannot be decrypted",
    "unknown_connection": "The account's connection is not in the config",
    "slow_client": "The caller sent its request too slowly",
    "shutdown": "The gateway stopped during the request",
    "crash": "The gateway crashed on this request",
}
_BY_CAUSE = {
    "quota": "An allowance or a balance is spent",
    "rate": "A rate limit was reached",
    "credential": "A key was refused",
    "request": "The request cannot be served as it was sent",
    "outage": "The upstream is unavailable",
}
_CUSTOMERS_CODES = set(Code) - {Code.RATE_LIMITED, Code.UPSTREAM_UNAVAILABLE}
# A wrong port, host name or proxy is nearly always in our own config.
_OUR_TRANSPORT_CODES = {"ENOTFOUND", "EAI_AGAIN", "EPROXY", "EMFILE", "WRONG_VERSION_NUMBER"}

FAULT_IN_WORDS = {
    "customer": "The customer's: their allowance, key, plan or request.",
    "operator": "Ours: the customer can do nothing about it.",
    "upstream": "The upstream's, or the way to it: not the customer's.",
}


def summarise(reason: str | None, cause: str | None, transport_code: str | None = None) -> str:
    return (
        _BY_TRANSPORT_CODE.get(transport_code or "")
        or _BY_REASON.get(reason or "")
        or _BY_CAUSE.get(cause or "", "The request failed")
    )


def whose_fault(
    code: str | None,
    cause: str | None,
    reason: str | None = None,
    source: str | None = None,
    transport_code: str | None = None,
) -> Fault | None:
    if code is None:
        return None
    if code in _CUSTOMERS_CODES or reason == "account_rate_limit":
        return "customer"
    ours = source == "gateway" or cause in ("quota", "credential")
    return "operator" if ours or transport_code in _OUR_TRANSPORT_CODES else "upstream"


def reply_to_customer(sentence: str, failed_at: float, served_again_at: float | None) -> str:
    """Made only of what the customer was already told, so it can hold no upstream detail."""
    paragraphs = [
        f"We found your request of {_moment(failed_at)}. This is why it failed:",
        sentence,
    ]
    if served_again_at:
        paragraphs.append(
            f"Your account has had a successful request since, on {_moment(served_again_at)}."
        )
    return "\n\n".join(paragraphs)


def _moment(timestamp: float) -> str:
    moment = datetime.fromtimestamp(timestamp, UTC)
    return f"{moment.day} {moment:%B %Y at %H:%M} UTC"
