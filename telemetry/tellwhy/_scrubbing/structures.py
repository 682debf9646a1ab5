"""Scrubbing values that have keys: span attributes, log fields, JSON."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from tellwhy._scrubbing.prompts import is_content_attribute
from tellwhy._scrubbing.shapes import MARK, is_secret_field, is_secret_flag, names_secret
from tellwhy._scrubbing.text import are_clean, scrub, scrub_emails

_MAX_DEPTH = 32
_MAX_NAME_LENGTH = 200
_MAX_CACHED_NAMES = 4096
_OUR_NAME = re.compile(r"tellwhy\.[a-z_.]{1,24}")
# An upstream's own text, which may quote an e-mail address.
_DETAIL = "tellwhy.error.detail"
_TOO_DEEP = "[nested too deeply]"
_NUMBERS = (int, float, bool, type(None))

_plain_names: set[str] = set()


class _Role(Enum):
    PLAIN = auto()
    CONTENT = auto()
    CREDENTIAL = auto()


@lru_cache(maxsize=_MAX_CACHED_NAMES)
def _role(name: str) -> _Role:
    if is_content_attribute(name):
        return _Role.CONTENT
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
    copy = dict(attributes or ())
    if _needs_no_change(copy):
        if _DETAIL in copy:
            copy[_DETAIL] = scrub_value(copy[_DETAIL], emails=True)
        return copy
    cleaned: dict[str, Any] = {}
    for name, value in copy.items():
        role = _role(name[:_MAX_NAME_LENGTH])
        if role is _Role.CONTENT and not isinstance(value, _NUMBERS):
            continue
        if role is _Role.CREDENTIAL and is_secret_field(name, value):
            value = MARK
        elif not isinstance(value, _NUMBERS):
            value = scrub_value(value, emails=name == _DETAIL)
        # A caller must not be able to erase one of our attributes by sending its name as a key.
        cleaned[name if _OUR_NAME.fullmatch(name) else scrub(name)] = value
    return cleaned


def _needs_no_change(attributes: dict[str, Any]) -> bool:
    """The usual case, told without a call for each attribute."""
    if not _plain_names.issuperset(attributes):
        if len(_plain_names) > _MAX_CACHED_NAMES:
            _plain_names.clear()
        for name in attributes:
            if len(name) > _MAX_NAME_LENGTH or _role(name) is not _Role.PLAIN:
                return False
            _plain_names.add(name)
    texts = list(attributes)
    for value in attributes.values():
        if type(value) is str:
            texts.append(value)
        elif type(value) is tuple and all(type(item) is str for item in value):
            if any(map(is_secret_flag, value)):
                return False
            texts += value
        elif type(value) not in _NUMBERS:
            return False
    return are_clean(texts)


def _scrub_with_emails(text: str) -> str:
    return scrub_emails(scrub(text))


def _walk(value: Any, clean: Callable[[str], str], keep: bool, parents: tuple[int, ...]) -> Any:
    if type(value) is str:
        return clean(value)
    if isinstance(value, _NUMBERS):
        is_json = not isinstance(value, float) or math.isfinite(value)
        return value if is_json or keep else str(value)
    if type(value) is dict and _is_flat_and_clean(value, clean):
        return value if keep else value.copy()
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return _scrub_object(value, clean, keep)
    if len(parents) >= _MAX_DEPTH or id(value) in parents:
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
    flags = [None, *before]
    after = [
        MARK if is_secret_flag(flag) else walk(it) for flag, it in zip(flags, before, strict=False)
    ]
    if keep and _are_same(before, after):
        return value
    if isinstance(value, tuple):
        return value._make(after) if keep and hasattr(value, "_make") else tuple(after)
    return set(after) if keep and isinstance(value, set | frozenset) else after


def _is_flat_and_clean(fields: dict[Any, Any], clean: Callable[[str], str]) -> bool:
    """The usual case for a log record's fields: plain names, and text that holds no secret."""
    for name, value in fields.items():
        if type(name) is not str or type(value) is not str:
            return False
        if _role(name[:_MAX_NAME_LENGTH]) is not _Role.PLAIN:
            return False
        if clean(name) != name or clean(value) != value:
            return False
    return True


def _are_same(before: Iterable[object], after: Iterable[object]) -> bool:
    return all(map(operator.is_, before, after))


def _scrub_object(value: object, clean: Callable[[str], str], keep: bool) -> Any:
    text = value.decode(errors="replace") if isinstance(value, bytes | bytearray) else str(value)
    cleaned = clean(text)
    is_kept = keep and cleaned == text and clean(shown := repr(value)) == shown
    return value if is_kept else cleaned


def _is_hidden(key: str, value: object) -> bool:
    role = _role(key[:_MAX_NAME_LENGTH])
    if role is _Role.CONTENT:
        return not isinstance(value, _NUMBERS)
    return role is _Role.CREDENTIAL and is_secret_field(key, value)
