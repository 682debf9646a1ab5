"""Received text made safe to store: without content, secrets, e-mail addresses or colour codes."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from tellwhy import scrub
from tellwhy._internal import SentRequest, one_line, printable, scrub_attributes, scrub_emails
from tellwhy_services.ingest.otlp import Span
from tellwhy_services.ingest.values import Attributes
from tellwhy_services.store.content import ContentFilter

_MAX_NAME_LENGTH = 500
_MAX_REMEMBERED = 20_000
_SCALARS = (str, int, bool)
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
    """For one batch. Its spans repeat most attributes, so those found clean are remembered."""

    def __init__(self, content: ContentFilter) -> None:
        self._content = content
        self._clean: set[tuple[str, Any]] = set()

    def attributes(self, found: Attributes, event_name: str | None = None) -> Attributes:
        """It may return `found` itself."""
        if event_name:
            return _scrubbed(self._content(found), event_name)
        clean = self._clean
        unseen = {
            pair[0]: pair[1]
            for pair in found.items()
            if type(pair[1]) not in _SCALARS or pair not in clean
        }
        if not unseen:
            return found
        cleaned = _scrubbed(self._content(unseen))
        if len(clean) < _MAX_REMEMBERED:
            clean.update(
                pair
                for pair in unseen.items()
                if type(pair[1]) in _SCALARS and cleaned.get(pair[0]) == pair[1]
            )
        if cleaned == unseen:
            return found
        return {name: value for name, value in found.items() if name not in unseen} | cleaned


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
