"""Every sentence that a customer can read, with a product's name, links and overrides.

`{name}` is a fact. A part in square brackets is left out when a fact in it is unknown.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tellwhy._errors.codes import Code
from tellwhy._text import one_line

# LangChain and Claude Code shorten a conversation when they read these words.
_CLIENTS_MATCH = "prompt is too long"
_FACT = re.compile(r"\{(\w*)\}")
_FACT_OR_OPTIONAL_PART = re.compile(r"\[([^\[\]]*\{\w+\}[^\[\]]*)\]|\{\w+\}")
_LINK = re.compile(
    r"\b(?:[a-z][a-z0-9+.-]*://|mailto:|www\.|(?:[a-z0-9-]+\.)+[a-z]{2,}/)[^\s<>\"]+", re.IGNORECASE
)


class CatalogueEntry(NamedTuple):
    code: Code
    message: str
    action: str
    link: Literal["dashboard", "support"] | None = None
    facts: tuple[str, ...] = ()


def _allowance(message: str, action: str, link: Literal["dashboard", "support"]) -> CatalogueEntry:
    return CatalogueEntry(Code.ALLOWANCE_EXHAUSTED, message, action, link, ("amount",))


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
    "key_invalid": CatalogueEntry(
        Code.KEY_INVALID,
        "Your[ {product}] API key is not recognised.",
        "Copy a fresh one from the dashboard.",
        "dashboard",
    ),
    "key_blocked": CatalogueEntry(
        Code.KEY_INVALID,
        "Your[ {product}] API key is blocked, or is not allowed to do this.",
        "Contact support with the request id to have your access restored.",
        "support",
    ),
    "subscription_past_due": CatalogueEntry(
        Code.SUBSCRIPTION_INACTIVE,
        "Your[ {product}] subscription is past due because a payment failed.",
        "Update your card to restore access.",
        "dashboard",
    ),
    "subscription_cancelled": CatalogueEntry(
        Code.SUBSCRIPTION_INACTIVE,
        "Your[ {product}] subscription was cancelled.",
        "Resubscribe to restore access.",
        "dashboard",
    ),
    "subscription_inactive": CatalogueEntry(
        Code.SUBSCRIPTION_INACTIVE,
        "Your[ {product}] subscription is not active.",
        "Check your billing settings.",
        "dashboard",
    ),
    "rate_limited": CatalogueEntry(
        Code.RATE_LIMITED,
        "Too many requests arrived in a short time.",
        "Wait {wait}, then try again.",
        facts=("wait",),
    ),
    "upstream_unavailable": CatalogueEntry(
        Code.UPSTREAM_UNAVAILABLE,
        "The service is temporarily unavailable, and this is not your doing.",
        "Try again shortly; if it lasts over an hour, contact support with the request id.",
        "support",
    ),
    "known_incident": CatalogueEntry(
        Code.UPSTREAM_UNAVAILABLE,
        "The service is having trouble that we know of[, since {since}]; this is not your doing.",
        "Try again shortly, or use another model; you need not report it.",
        "support",
        ("since",),
    ),
    "upstream_refused": CatalogueEntry(
        Code.UPSTREAM_UNAVAILABLE,
        "Your request cannot be served because of a problem on our side.",
        "Contact support with the request id.",
        "support",
    ),
    "bad_request": CatalogueEntry(
        Code.BAD_REQUEST,
        "The request cannot be served as it was sent.",
        "Check its model, parameters and content before you send it again.",
    ),
    "unparseable": CatalogueEntry(
        Code.BAD_REQUEST,
        "The request body could not be parsed[: {problem}].",
        "Send one complete JSON object, encoded as UTF-8.",
        facts=("problem",),
    ),
    "too_large": CatalogueEntry(
        Code.BAD_REQUEST,
        "The request is too large[: it has {tokens} tokens][ (the limit is {limit})].",
        "Send less at once.",
        facts=("tokens", "limit"),
    ),
    "context_too_long": CatalogueEntry(
        Code.BAD_REQUEST,
        # pydantic-ai matches "maximum context length".
        "The prompt is too long for the model's maximum context length[: it needs {tokens} tokens]"
        "[ (the limit is {limit})].",
        "Shorten the prompt, ask for fewer output tokens, or use a model with a larger context.",
        facts=("tokens", "limit"),
    ),
    "unknown_model": CatalogueEntry(
        Code.BAD_REQUEST,
        "The requested model is unknown or cannot serve this request.",
        "Choose another model; GET /v1/models lists them.",
    ),
    "content_refused": CatalogueEntry(
        Code.BAD_REQUEST,
        "The request was refused under the model's content policy.",
        "Change the content before you send it again.",
    ),
    "invalid_parameter": CatalogueEntry(
        Code.BAD_REQUEST,
        "A parameter of the request[, `{parameter}`,] is missing, invalid or not supported.",
        "Correct it, then send the request again.",
        facts=("parameter",),
    ),
    "unknown_response": CatalogueEntry(
        Code.BAD_REQUEST,
        "Your account has no stored response, thread, file or container with this id.",
        "Use an id that this API gave you in the last 30 days, or send the content itself.",
    ),
    "unknown_route": CatalogueEntry(
        Code.BAD_REQUEST,
        "There is no such route, or it does not take this method.",
        "Check the method, the path and your base URL[; this API serves {routes}].",
        facts=("routes",),
    ),
}


@dataclass(frozen=True, slots=True)
class Wording:
    code: Code
    message: str
    action: str | None
    url: str | None
    # The part of the request that is wrong, for the protocols that have a field for it.
    parameter: str | None = None


class Catalogue:
    """The words for each way a request can fail.

    `overrides` maps an entry's name to a new `message`, `action` or `url`. An unknown entry or
    fact, or a link that is not one of the two given here, raises `ValueError`.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        dashboard_url: str | None = None,
        support_url: str | None = None,
        overrides: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        self._name = name
        links = {"dashboard": dashboard_url, "support": support_url, None: None}
        self._approved_links = [link for link in links.values() if link]
        self._templates = {
            key: {"message": entry.message, "action": entry.action, "url": links[entry.link] or ""}
            for key, entry in ENTRIES.items()
        }
        for key, override in (overrides or {}).items():
            self._check(key, override)
            self._templates[key].update(override)
        context = self._templates["context_too_long"]
        if _CLIENTS_MATCH not in context["message"]:
            context["message"] += f" The {_CLIENTS_MATCH}."

    def word(self, entry: str, facts: Mapping[str, object] | None = None) -> Wording:
        """Fill in an entry. Facts that are None or absent are left out."""
        template = self._templates[entry]
        known = {"product": self._name, **(facts or {})}
        parameter = "model" if entry == "unknown_model" else known.get("parameter")
        return Wording(
            ENTRIES[entry].code,
            _fill(template["message"], known),
            _fill(template["action"], known) or None,
            template["url"] or None,
            str(parameter) if parameter else None,
        )

    def _check(self, key: str, override: Mapping[str, str]) -> None:
        if key not in ENTRIES:
            choices = difflib.get_close_matches(key, ENTRIES) or ENTRIES
            raise ValueError(f"{key}: no such entry. Use one of: {', '.join(choices)}.")
        facts = ("product", *ENTRIES[key].facts)
        for part, text in override.items():
            if part not in ("message", "action", "url"):
                raise ValueError(f"{key}.{part}: no such part. Use message, action or url.")
            if part == "message" and not text.strip():
                raise ValueError(f"{key}.message: it is empty. Say what happened and why.")
            if unknown := [fact for fact in _FACT.findall(text) if fact not in facts]:
                offered = ", ".join(f"{{{fact}}}" for fact in facts)
                raise ValueError(f"{key}.{part}: {{{unknown[0]}}} is not known. Use {offered}.")
            links = [text] if part == "url" and text else _LINK.findall(text)
            for link in links:
                if {link, link.rstrip(".,;:!?)")}.isdisjoint(self._approved_links):
                    approved = " or ".join(self._approved_links) or "no link"
                    raise ValueError(
                        f"{key}.{part}: {link} is not one of the product's links. Use {approved}."
                    )


def _fill(template: str, facts: Mapping[str, object]) -> str:
    if "{" not in template:
        return one_line(template)

    def replace(match: re.Match[str]) -> str:
        part = match[1] or match[0]
        if any(facts.get(name) is None for name in _FACT.findall(part)):
            return ""
        return _FACT.sub(lambda fact: str(facts[fact[1]]), part)

    return one_line(_FACT_OR_OPTIONAL_PART.sub(replace, template))


DEFAULT_CATALOGUE = Catalogue()
