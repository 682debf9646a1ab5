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
_MAX_NAMES = 2000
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
    """For one batch. Its spans repeat most attributes, so those found clean are remembered."""

    def __init__(self, content: ContentFilter) -> None:
        self._content = content
        # The clean texts under each name for which the scrubber has no rule of its own.
        self._clean: dict[str, set[str]] = {}

    def attributes(self, found: Attributes, event_name: str | None = None) -> Attributes:
        """It may return `found` itself."""
        if event_name:
            return _scrubbed(self._content(found), event_name)
        clean, unclean = self._clean, {}
        for name, value in found.items():
            texts = clean.get(name)
            if texts is not None:
                kind = type(value)
                if (value in texts) if kind is str else (kind is int or kind is bool):
                    continue
            if not self._is_clean(name, value, texts):
                unclean[name] = value
        if not unclean:
            return found
        kept = {name: value for name, value in found.items() if name not in unclean}
        return kept | _scrubbed(self._content(unclean))

    def body(self, body: Any, event_name: str) -> Any:
        """A log record's."""
        return _scrubbed({"data": self._content.body(body, event_name)}, event_name).get("data")

    def _is_clean(self, name: str, value: Any, texts: set[str] | None) -> bool:
        if texts is None:
            if len(self._clean) < _MAX_NAMES and _scrubbed({name: _PROBE}) == {name: _PROBE}:
                self._clean[name] = set()
            return False
        if type(value) is not str:
            return type(value) is float and math.isfinite(value)
        if self._content.value(name, value) != value or "\x1b" in value:
            return False
        if scrub_emails(scrub(value)) != value:
            return False
        texts.add(value)
        return True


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
