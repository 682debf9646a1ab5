"""Every sentence that a customer can read.

`{name}` is a fact. A part in square brackets is left out when a fact in it is unknown.
"""

from typing import Literal, NamedTuple

from tellwhy._errors.codes import Code


class Entry(NamedTuple):
    code: Code
    message: str
    action: str
    link: Literal["dashboard", "support"] | None = None
    facts: tuple[str, ...] = ()


def _allowance(message: str, action: str, link: Literal["dashboard", "support"]) -> Entry:
    return Entry(Code.ALLOWANCE_EXHAUSTED, message, action, link, ("amount",))


ENTRIES = {
    "allowance_exhausted": _allowance(
        "You have used your[ {amount}][ {product}] allowance for this billing cycle.",
        "It resets at the start of your next billing cycle; contact support if you need more.",
        "support",
    ),
    "allowance_daily": _allowance(
        "You have used your[ {amount}] daily[ {product}] allowance.",
        "It resets daily; contact support if you need more.",
        "support",
    ),
    "allowance_weekly": _allowance(
        "You have used your[ {amount}] weekly[ {product}] allowance.",
        "It resets weekly; contact support if you need more.",
        "support",
    ),
    "allowance_trial": _allowance(
        "You have used your[ {amount}][ {product}] trial allowance.",
        "It does not reset; the full allowance comes with the paid plan.",
        "dashboard",
    ),
    "key_invalid": Entry(
        Code.KEY_INVALID,
        "Your[ {product}] API key is not recognised.",
        "Copy a fresh one from the dashboard.",
        "dashboard",
    ),
    "subscription_past_due": Entry(
        Code.SUBSCRIPTION_INACTIVE,
        "Your[ {product}] subscription is past due because a payment failed.",
        "Update your card to restore access.",
        "dashboard",
    ),
    "subscription_cancelled": Entry(
        Code.SUBSCRIPTION_INACTIVE,
        "Your[ {product}] subscription was cancelled.",
        "Resubscribe to restore access.",
        "dashboard",
    ),
    "subscription_inactive": Entry(
        Code.SUBSCRIPTION_INACTIVE,
        "Your[ {product}] subscription is not active.",
        "Check your billing settings.",
        "dashboard",
    ),
    "rate_limited": Entry(
        Code.RATE_LIMITED,
        "Too many requests arrived in a short time.",
        "Wait {wait}, then try again.",
        facts=("wait",),
    ),
    "upstream_unavailable": Entry(
        Code.UPSTREAM_UNAVAILABLE,
        "The service is temporarily unavailable, and this is not your doing.",
        "Try again shortly; if it lasts over an hour, contact support with the request id.",
        "support",
    ),
    "upstream_refused": Entry(
        Code.UPSTREAM_UNAVAILABLE,
        "Your request cannot be served because of a problem on our side.",
        "Contact support with the request id.",
        "support",
    ),
    "bad_request": Entry(
        Code.BAD_REQUEST,
        "The request cannot be served as it was sent.",
        "Check its model, parameters and content before you send it again.",
    ),
    "unparseable": Entry(
        Code.BAD_REQUEST,
        "The request body could not be parsed[: {problem}].",
        "Send one complete JSON object, encoded as UTF-8.",
        facts=("problem",),
    ),
    "too_large": Entry(
        Code.BAD_REQUEST,
        "The request is too large[: it has {tokens} tokens][ (the limit is {limit})].",
        "Send less at once.",
        facts=("tokens", "limit"),
    ),
    "context_too_long": Entry(
        Code.BAD_REQUEST,
        "The request is too long for the model's context[: it needs {tokens} tokens]"
        "[ (the limit is {limit})].",
        "Shorten the prompt, ask for fewer output tokens, or use a model with a larger context.",
        facts=("tokens", "limit"),
    ),
    "unknown_model": Entry(
        Code.BAD_REQUEST,
        "The requested model is unknown or cannot serve this request.",
        "Choose another model; GET /v1/models lists them.",
    ),
    "content_refused": Entry(
        Code.BAD_REQUEST,
        "The request was refused under the model's content policy.",
        "Change the content before you send it again.",
    ),
    "invalid_parameter": Entry(
        Code.BAD_REQUEST,
        "A parameter of the request[, `{parameter}`,] is missing, invalid or not supported.",
        "Correct it, then send the request again.",
        facts=("parameter",),
    ),
    "unknown_response": Entry(
        Code.BAD_REQUEST,
        "Your account has no stored response with this id.",
        "Use the id of a response that you stored in the last 30 days, or send the whole input.",
    ),
    "unknown_route": Entry(
        Code.BAD_REQUEST,
        "There is no such route, or it does not take this method.",
        "Check the path and the method, and that your base URL ends in /v1.",
    ),
}
