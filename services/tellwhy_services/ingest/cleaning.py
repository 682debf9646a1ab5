"""Received text made safe to store: without content, secrets, e-mail addresses or colour codes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from typing import Any

from tellwhy import scrub
from tellwhy._internal import SentRequest, one_line, printable, scrub_attributes, scrub_emails
from tellwhy_services.ingest.otlp import Span
from tellwhy_services.ingest.values import Attributes
from tellwhy_services.store.content import ContentFilter

_MAX_NAME_LENGTH = 500
_UNHASHABLE = (list, dict)
_WORD = re.compile(r"[A-Za-z0-9_./-]{1,64}")
# Harmless by its shape, and removed under any name that stands for a credential or for content.
_PROBE = "x7Kq2mVz9Lp4Rw8Ts5Yb3Nd6"
# Control sequences, such as colours, and operating system commands, such as links.
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-?]*+[ -/]*+[@-~]|\x1b\][^\x07\x1b]*+(?:\x07|\x1b\\)")
_PROMPT_NAME = re.compile(
    r"gen_ai\.(?:input\.messages|system_instructions|prompt(?:\.\d+\.content)?$)|input\.value"
    r"|ai\.prompt(?:\.messages)?$|langfuse\.observation\.input|llm\.\w+\.(?:messages|input)$"
)
_ERROR_TEXTS = (
    *("exception.message", "exception.stacktrace", "error.message", "error.stack_trace"),
    *("error.code", "error.type", "litellm.provider.error.code", "tellwhy.error.detail"),
    "langfuse.observation.status_message",
)


class Cleaner:
    """For the attributes of some records. They repeat, so each distinct pair is checked once."""

    def __init__(self, content: ContentFilter, expected: Iterable[Attributes] = ()) -> None:
        self._content = content
        self._clean = _clean_pairs(content, expected)

    def attributes(self, found: Attributes, event_name: str | None = None) -> Attributes:
        """It may return `found` itself."""
        if event_name:
            return _scrubbed(self._content(found), event_name)
        try:
            if self._clean.issuperset(found.items()):
                return found
        except TypeError:
            pass
        kept: Attributes = {}
        unclean: Attributes = {}
        for name, value in found.items():
            is_clean = type(value) not in _UNHASHABLE and (name, value) in self._clean
            (kept if is_clean else unclean)[name] = value
        return kept | _scrubbed(self._content(unclean))

    def body(self, body: Any, event_name: str) -> Any:
        """A log record's."""
        return _scrubbed({"data": self._content.body(body, event_name)}, event_name).get("data")


def _clean_pairs(content: ContentFilter, many: Iterable[Attributes]) -> set[tuple[str, Any]]:
    """Names and values that neither the filter nor the scrubber would change."""
    pairs: set[tuple[str, Any]] = set()
    for found in many:
        try:
            pairs.update(found.items())
        except TypeError:
            pairs.update(pair for pair in found.items() if type(pair[1]) not in _UNHASHABLE)
    by_name = defaultdict(list)
    for name, value in pairs:
        by_name[name].append(value)
    for name, values in by_name.items():
        unclean = _unclean(content, name, values) if _is_plain_name(name) else values
        pairs.difference_update(zip(repeat(name), unclean))
    return pairs


def _unclean(content: ContentFilter, name: str, values: list[Any]) -> list[Any]:
    texts = [value for value in values if type(value) is str]
    # Most are ids that never repeat. One scan of them all costs a fraction of a scan of each.
    if all(map(_WORD.fullmatch, texts)) and _is_clean("\n".join(texts)):
        unclean = [] if content.keeps_identifiers(name) else texts
    else:
        unclean = [one for one in texts if content.value(name, one) != one or not _is_clean(one)]
    return unclean + [
        value
        for value in values
        if type(value) is bytes or (type(value) is float and not math.isfinite(value))
    ]


def _is_plain_name(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and _scrubbed({name: _PROBE}) == {name: _PROBE}


def _is_clean(text: str) -> bool:
    return "\x1b" not in text and scrub_emails(scrub(text)) == text


def clean_text(text: str) -> str:
    return text and printable(scrub_emails(scrub(_without_escapes(text))))


def clean_name(text: str) -> str:
    return one_line(clean_text(text), _MAX_NAME_LENGTH)


def clean_value(value: Any) -> Any:
    """Any value, as JSON's types. Entries that name a credential are blanked."""
    return _scrubbed({"value": value})["value"]


def remove_quoted_prompts(spans: Iterable[Span]) -> None:
    """An error may quote the prompt, which only the spans of its own trace can show."""
    failed: dict[str, list[Span]] = {}
    for span in spans:
        if span.status == "error":
            failed.setdefault(span.trace_id, []).append(span)
    for of_trace in failed.values():
        prompts = [
            value if value[0] in "[{" else json.dumps(value)
            for span in of_trace
            for name, value in span.attributes.items()
            if value and type(value) is str and _PROMPT_NAME.match(name)
        ]
        if prompts:
            sent = SentRequest("\n".join(dict.fromkeys(prompts)).encode(errors="replace"))
            for span in of_trace:
                _remove_quotes(span, sent)


def _remove_quotes(span: Span, sent: SentRequest) -> None:
    span.status_message = sent.without_prompt(span.status_message)
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        for name in _ERROR_TEXTS:
            if type(text := attributes.get(name)) is str:
                attributes[name] = sent.without_prompt(text)


def _scrubbed(attributes: Attributes, event_name: str | None = None) -> Attributes:
    # Colour codes go first, because one inside a secret would hide its shape.
    plain = {
        name: _without_escapes(value) if type(value) is str else value
        for name, value in attributes.items()
    }
    cleaned = scrub_attributes(plain, event_name=event_name)
    return {scrub_emails(name): _without_emails(value) for name, value in cleaned.items()}


def _without_emails(value: Any) -> Any:
    if type(value) is str:
        return scrub_emails(value)
    if type(value) is float:
        return value if math.isfinite(value) else str(value)
    if type(value) is dict:
        return {scrub_emails(key): _without_emails(item) for key, item in value.items()}
    return list(map(_without_emails, value)) if type(value) in (list, tuple) else value


def _without_escapes(text: str) -> str:
    return _TERMINAL_ESCAPE.sub("", text) if "\x1b" in text else text
