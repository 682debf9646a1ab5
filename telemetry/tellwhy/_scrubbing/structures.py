"""Scrubbing values that have keys: span attributes, log fields, JSON."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from tellwhy._context import current_request
from tellwhy._scrubbing.prompts import is_content_attribute
from tellwhy._scrubbing.shapes import MARK, is_secret_field, names_secret
from tellwhy._scrubbing.text import scrub, scrub_emails, scrub_with

_DEEPEST = 32
_TOO_DEEP = "[nested too deeply]"
_NUMBERS = (int, float, bool, type(None))


class _Role(Enum):
    PLAIN = auto()
    CONTENT = auto()
    CREDENTIAL = auto()
    UPSTREAM_TEXT = auto()


@lru_cache(maxsize=4096)
def _role(name: str) -> _Role:
    if is_content_attribute(name):
        return _Role.CONTENT
    if name == "tellwhy.error.detail":
        return _Role.UPSTREAM_TEXT
    return _Role.CREDENTIAL if names_secret(name) else _Role.PLAIN


def scrub_value(value: Any, *, emails: bool = False, keep_clean_objects: bool = False) -> Any:
    """A scrubbed copy made of JSON's types. An entry whose key names a credential is blanked.

    Any other object becomes its scrubbed `str()`. With `keep_clean_objects`, whatever shows no
    secret is returned itself, so that it prints as its owner meant it to.
    """
    return _walk(value, _scrub_with_emails if emails else scrub, keep_clean_objects, ())


def scrub_attributes(
    attributes: Mapping[str, Any] | None, *, event_name: str | None = None
) -> dict[str, Any]:
    """A scrubbed copy of a span's or a log record's attributes, without prompts or completions.

    An event such as `gen_ai.user.message` is content under whatever names, so it keeps none.
    """
    if event_name and is_content_attribute(event_name):
        return {}
    request = current_request.get()
    secrets = () if request is None else request.secrets
    cleaned: dict[str, Any] = {}
    for name, value in (attributes or {}).items():
        role = _role(name[:200])
        if role is _Role.PLAIN and type(value) is str:
            value = scrub_with(value, secrets)
        elif role is _Role.CONTENT and not isinstance(value, _NUMBERS):
            continue
        elif role is _Role.CREDENTIAL and is_secret_field(name, value):
            value = MARK
        elif not isinstance(value, _NUMBERS):
            value = scrub_value(value, emails=role is _Role.UPSTREAM_TEXT)
        cleaned[scrub_with(name, secrets)] = value
    return cleaned


def _scrub_with_emails(text: str) -> str:
    return scrub_emails(scrub(text))


def _walk(value: Any, clean: Callable[[str], str], keep: bool, parents: tuple[int, ...]) -> Any:
    if type(value) is str:
        return clean(value)
    if isinstance(value, _NUMBERS):
        is_json = not isinstance(value, float) or math.isfinite(value)
        return value if is_json or keep else str(value)
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return _scrub_object(value, clean, keep)
    if len(parents) >= _DEEPEST or id(value) in parents:
        return _TOO_DEEP
    walk = partial(_walk, clean=clean, keep=keep, parents=(*parents, id(value)))
    if isinstance(value, Mapping):
        pairs = list(value.items())
        cleaned = [
            (_scrub_object(key, clean, keep), MARK if _is_hidden(str(key), item) else walk(item))
            for key, item in pairs
        ]
        return value if keep and _are_same(chain(*pairs), chain(*cleaned)) else dict(cleaned)
    before = list(value)
    after = list(map(walk, before))
    if keep and _are_same(before, after):
        return value
    if isinstance(value, tuple):
        return value._make(after) if keep and hasattr(value, "_make") else tuple(after)
    return set(after) if keep and isinstance(value, set | frozenset) else after


def _are_same(before: Iterable[object], after: Iterable[object]) -> bool:
    return all(map(operator.is_, before, after))


def _scrub_object(value: object, clean: Callable[[str], str], keep: bool) -> Any:
    text = value.decode(errors="replace") if isinstance(value, bytes | bytearray) else str(value)
    cleaned = clean(text)
    is_kept = keep and cleaned == text and clean(shown := repr(value)) == shown
    return value if is_kept else cleaned


def _is_hidden(key: str, value: object) -> bool:
    role = _role(key[:200])
    if role is _Role.CONTENT:
        return not isinstance(value, _NUMBERS)
    return role is _Role.CREDENTIAL and is_secret_field(key, value)
