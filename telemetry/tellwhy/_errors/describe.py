"""Any failure as one safe line."""

import contextlib
import re
from collections.abc import Mapping

from tellwhy._errors.transport import transport_code
from tellwhy._scrubbing import scrub
from tellwhy._text import one_line

__all__ = ["describe_failure", "transport_code"]

_DEEPEST = 4
_MAX_ERRORS = 10
_MAX_TEXT = 16_000
_TRANSPORT_CODE = re.compile(
    r"E(?!RROR\b)[A-Z_]{2,30}|(?:ERR|UND_ERR|CERT)_[A-Z_]{2,50}|\w+_CERT\w*"
)
# Asynchronous clients raise these with no text at all.
_IN_PLAIN_WORDS = {
    "ConnectTimeout": "Timed out while connecting",
    "ReadTimeout": "Timed out waiting for the answer",
    "WriteTimeout": "Timed out while sending",
    "PoolTimeout": "Timed out waiting for a free connection",
    "TimeoutError": "Timed out",
    "ConnectError": "Could not connect",
    "ReadError": "The connection broke while reading",
    "WriteError": "The connection broke while sending",
}


def describe_failure(value: object, fallback: str = "Provider error", max_length: int = 100) -> str:
    """One scrubbed line, ending in a transport code such as `(ECONNREFUSED)` if there is one.

    Only message-shaped fields are read, so an error that holds a request never shows its headers.
    It never raises.
    """
    message = one_line(scrub((_message(value, _DEEPEST) or fallback)[:_MAX_TEXT]))
    code = _code(value, _DEEPEST)
    if code is None or code in one_line(message, max_length):
        return one_line(message, max_length)
    tail = f" ({code})"
    return (one_line(message, max(max_length - len(tail), 0)) + tail).lstrip()


def _message(value: object, depth: int) -> str | None:
    if isinstance(value, str):
        return _text(value)
    if depth == 0:
        return None
    if isinstance(value, BaseException):
        return _exceptions_message(value, depth)
    error = _field(value, "error")
    for candidate in (_field(error, "message"), _field(value, "message"), error):
        if said := _text(candidate):
            return said
    for name in ("detail", "errors"):
        found = _field(value, name)
        if said := _joined(found, depth) if isinstance(found, list | tuple) else _text(found):
            return said
    return _text(_field(value, "msg")) or _text(_field(value, "name"))


def _exceptions_message(error: BaseException, depth: int) -> str:
    name = type(error).__name__
    if isinstance(error, BaseExceptionGroup):
        return _joined(error.exceptions, depth) or name
    # The text of an exception made from an object is that whole object, printed.
    prints_its_arguments = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
    if prints_its_arguments and not all(isinstance(part, str | int) for part in error.args):
        return _joined(error.args, depth) or name
    with contextlib.suppress(
        Exception
    ):  # tellwhy: ignore[TW009] with a broken __str__, its name will do
        if said := _text(str(error)):
            return said
    return _IN_PLAIN_WORDS.get(name, name)


def _joined(errors: list[object] | tuple[object, ...], depth: int) -> str | None:
    messages = (_message(error, depth - 1) for error in errors[:_MAX_ERRORS])
    return ", ".join(message[:_MAX_TEXT] for message in messages if message) or None


def _code(value: object, depth: int) -> str | None:
    if isinstance(value, BaseException):
        return transport_code(value)
    if depth == 0 or value is None:
        return None
    code = _field(value, "code")
    own = code if isinstance(code, str) and _TRANSPORT_CODE.fullmatch(code[:80]) else None
    return (
        _code(_field(value, "cause"), depth - 1) or own or _code(_field(value, "error"), depth - 1)
    )


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value.strip() else None


def _field(value: object, name: str) -> object:
    try:
        return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    except Exception:  # tellwhy: ignore[TW009] a property that raises counts as absent
        return None
