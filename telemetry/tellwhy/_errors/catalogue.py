"""A product's wording: our entries, its name and links, and the operator's overrides."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tellwhy._errors.codes import Code
from tellwhy._errors.wording import ENTRIES
from tellwhy._text import one_line

_FACT = re.compile(r"\{(\w*)\}")
_FACT_OR_OPTIONAL_PART = re.compile(r"\[([^\[\]]*\{\w+\}[^\[\]]*)\]|\{\w+\}")
_LINK = re.compile(
    r"\b(?:[a-z][a-z0-9+.-]*://|mailto:|www\.|(?:[a-z0-9-]+\.)+[a-z]{2,}/)[^\s<>\"]+", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Wording:
    code: Code
    message: str
    action: str | None
    url: str | None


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

    def word(self, entry: str, facts: Mapping[str, object] | None = None) -> Wording:
        """Fill in an entry. Facts that are None or absent are left out."""
        template = self._templates[entry]
        known = {"product": self._name, **(facts or {})}
        return Wording(
            ENTRIES[entry].code,
            _fill(template["message"], known),
            _fill(template["action"], known) or None,
            template["url"] or None,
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
    def replace(match: re.Match[str]) -> str:
        part = match[1] or match[0]
        if any(facts.get(name) is None for name in _FACT.findall(part)):
            return ""
        return _FACT.sub(lambda fact: str(facts[fact[1]]), part)

    return one_line(_FACT_OR_OPTIONAL_PART.sub(replace, template))


DEFAULT_CATALOGUE = Catalogue()
