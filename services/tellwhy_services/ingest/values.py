"""Typed reads of received attributes. Anyone may have sent them, so a value can be of any type."""

import re
from typing import Any

from tellwhy._internal import MARK, one_line

Attributes = dict[str, Any]

_MAX_NAME_LENGTH = 200
_MAX_TEXT_LENGTH = 1000
_MAX_SECONDS = 1e7
_REMOVED = re.compile(rf"{re.escape(MARK)}| left out\]")


def name_in(attributes: Attributes, *keys: str) -> str | None:
    """The first of these that is set, as one short line."""
    for key in keys:
        if key not in attributes:
            continue
        value = attributes[key]
        # A captured header is a list.
        if type(value) is list and value:
            value = value[0]
        if type(value) is str:
            # Values that were scrubbed or left out are alike, so they would merge accounts.
            if value and value != "None" and not ("[" in value and _REMOVED.search(value)):
                is_plain = len(value) <= _MAX_NAME_LENGTH and value.isprintable()
                if name := value.strip() if is_plain else one_line(value, _MAX_NAME_LENGTH):
                    return name
        elif type(value) is int:
            return str(value)
    return None


def url_in(attributes: Attributes, *keys: str) -> str:
    """The first of these that is set, without its query. Parts of it may have been scrubbed."""
    for key in keys:
        if type(url := attributes.get(key)) is str and url:
            return url[:_MAX_TEXT_LENGTH].partition("?")[0]
    return ""


def number_in(attributes: Attributes, *keys: str) -> int | None:
    for key in keys:
        if (value := attributes.get(key)) is None:
            continue
        if type(value) is int and 0 <= value < 2**31:
            return value
        if type(value) is str and len(value) < 12 and value.isdecimal():
            value = int(value)
        if type(value) in (int, float) and 0 <= value < 2**31:
            return int(value)
    return None


def seconds(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < _MAX_SECONDS else None


def text_of(value: object) -> str | None:
    return one_line(value, _MAX_TEXT_LENGTH) or None if isinstance(value, str) else None


def is_true(value: object) -> bool:
    return value is True or value in ("true", "True")
