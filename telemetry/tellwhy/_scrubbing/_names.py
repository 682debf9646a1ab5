"""Credentials that are told by the name beside them: `password=…`, `"api_key": "…"`."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tellwhy._scrubbing._shapes import Found, is_filled_in, looks_random

# A name must end in one of these, so `max_tokens` and `api_key_env` are no secrets.
_NAME = (
    r"(?:(?P<password>password|passwd|passphrase|(?<=[;_])pwd)|(?P<header>authorization|cookie)"
    r"|(?P<token>token)|secret|credentials?"
    r"|(?:api|access|secret|private|master|account|subscription|signing|encryption|license|auth"
    r"|admin|client|upstream|goog|functions)[ _.-]?key)"
)
_HINTS = ("key", "token", "secret", "passw", "passp", "pwd", "authorization", "cookie", "credent")
_NAMED = re.compile(
    rf"(?i){_NAME}(?: provided)?"
    r"(?:(?P<pair>['\"], ?(?=b?['\"]))|['\"]?\]?(?P<sign>[ \t]{0,8}(?:=>|[:=])[ \t]{0,8}))"
)
# Far quicker than `_NAMED`, and matches wherever that does.
_MAY_BE_NAMED = re.compile(
    rf"(?:{'|'.join(_HINTS)})[a-z]{{0,6}}(?: provided)?[\] \t]{{0,9}}['\":=]"
)
_KEY_NAME = re.compile(rf"(?i){_NAME}\Z")
_QUOTED = re.compile(r"""\[?b?(?:"((?:[^"\\\n]|\\.)*+)|'((?:[^'\\\n]|\\.)*+))""")
_BARE = re.compile(r"""([^\s"'&,;)}\\]++)""")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|api-?key|key|digest|negotiate)[ \t]+")
_COOKIES = re.compile(r"""((?:[^\s"'=;]++=[^\s"';]*+(?:; ?)?)++)""")
_END_OF_FIELD = re.compile(r"[,;}\r\n]|\Z")
_NUMBER = re.compile(r"[\d.e+-]{1,11}")


def find_named(text: str, lowered: str) -> Iterator[Found]:
    if not any(map(lowered.__contains__, _HINTS)) or not _MAY_BE_NAMED.search(lowered):
        return
    position = 0
    while name := _NAMED.search(text, position):
        position = name.end()
        value = _value_at(text, position)
        if value is None:
            continue
        start, end = value.span(value.lastindex or 0)
        if scheme := _SCHEME.match(text, start, end):
            start = scheme.end()
        if _is_secret(name, value, text[start:end]):
            yield Found(start, end, "credential")
        position = end if value.re is not _QUOTED else position


def _value_at(text: str, position: int) -> re.Match[str] | None:
    if quoted := _QUOTED.match(text, position):
        return quoted
    if text[position : position + 1] in "{[":
        return None
    if scheme := _SCHEME.match(text, position):
        position = scheme.end()
    is_cookie = "cookie" in text[max(position - 10, 0) : position].lower()
    return (is_cookie and _COOKIES.match(text, position)) or _BARE.match(text, position)


def _is_secret(name: re.Match[str], value: re.Match[str], secret: str) -> bool:
    """Syntax marks a value as one; in prose, as in `API key: see the dashboard`, its look must."""
    if name["pair"]:
        # In `"cause": "credential", "next.field": ...` the name is a value, and then comes a key.
        return looks_random(secret) and not value.string.startswith(":", value.end() + 1)
    is_field = value.re is _QUOTED or name["sign"] == "="
    if not is_field and name["sign"].startswith(":") and (name["password"] or name["header"]):
        is_field = _END_OF_FIELD.match(value.string, value.end()) is not None
    if is_field:
        return _holds_secret(name, secret)
    return looks_random(secret) and "(" not in secret and "://" not in secret


def _holds_secret(name: re.Match[str], value: str) -> bool:
    # A model's tokens are short or counted.
    if name["token"] and (len(value) < 6 or _NUMBER.fullmatch(value)):
        return False
    return is_filled_in(value)


@lru_cache(maxsize=4096)
def _secret_name(key: str) -> re.Match[str] | None:
    return _KEY_NAME.search(key)


def names_secret(key: str) -> bool:
    return _secret_name(key[-40:]) is not None


def is_secret_field(key: str, value: object) -> bool:
    """Whether a mapping's entry is a credential, going by its key."""
    name = _secret_name(key[-40:])
    if name is None or value is None or isinstance(value, bool):
        return False
    if isinstance(value, int | float):
        return bool(name["password"])
    return _holds_secret(name, value) if isinstance(value, str) else True
