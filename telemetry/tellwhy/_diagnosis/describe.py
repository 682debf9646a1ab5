"""Any failure as one safe line, and a network failure by the name of its root."""

import contextlib
import errno
import re
import socket
import ssl
from collections.abc import Iterator, Mapping

from tellwhy._scrubbing import scrub
from tellwhy._text import one_line

_MAX_DEPTH = 4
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
_MAX_LINKS = 32
# OpenSSL's verification results, by the names that Node and curl users know.
_CERTIFICATE_CODES = {
    9: "CERT_NOT_YET_VALID",
    10: "CERT_HAS_EXPIRED",
    18: "DEPTH_ZERO_SELF_SIGNED_CERT",
    19: "SELF_SIGNED_CERT_IN_CHAIN",
    20: "UNABLE_TO_GET_ISSUER_CERT_LOCALLY",
    21: "UNABLE_TO_VERIFY_LEAF_SIGNATURE",
    62: "CERT_HOSTNAME_MISMATCH",
    64: "CERT_HOSTNAME_MISMATCH",
}
# Failures with no OS error beneath them. Matched by name, so that no library is imported.
_CODE_OF_CLASS = {
    "TimeoutError": "ETIMEDOUT",
    "TimeoutException": "ETIMEDOUT",
    "ConnectionResetError": "ECONNRESET",
    "ConnectionRefusedError": "ECONNREFUSED",
    "BrokenPipeError": "EPIPE",
    "RemoteProtocolError": "ECONNRESET",
    "ServerDisconnectedError": "ECONNRESET",
    "ClientPayloadError": "ECONNRESET",
}
_PROXY_CLASSES = {"ProxyError", "ClientHttpProxyError", "ClientProxyConnectionError"}
# An HTTP parser quotes the bytes that it could not read, and they may be a completion.
_QUOTED_BYTES = re.compile(r"(?::\s*)?(?:bytearray\()?\bb\\?['\"].*", re.DOTALL)
_PARSER_ERRORS = {"RemoteProtocolError", "HttpProcessingError", "ClientResponseError"}
_PARSER_ERRORS |= {"ClientPayloadError", "ServerDisconnectedError"}


def describe_failure(value: object, fallback: str = "Provider error", max_length: int = 100) -> str:
    """One scrubbed line, ending in a transport code such as `(ECONNREFUSED)` if there is one.

    Only message-shaped fields are read, so an error that holds a request never shows its headers.
    It never raises.
    """
    message = one_line(scrub((_message(value, _MAX_DEPTH) or fallback)[:_MAX_TEXT]))
    code = _code(value, _MAX_DEPTH)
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
    with contextlib.suppress(Exception):  # With a broken __str__, its name will do.
        if said := _text(str(error)):
            is_parsers = not _PARSER_ERRORS.isdisjoint(class_names(error))
            return _QUOTED_BYTES.sub("", said[:_MAX_TEXT]) if is_parsers else said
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
    except Exception:  # A property that raises counts as absent.
        return None


def transport_code(error: BaseException) -> str | None:
    """A code such as `ECONNREFUSED`, or None if this is no network failure."""
    for link in _chain(error):
        if not _PROXY_CLASSES.isdisjoint(class_names(link)):
            return "EPROXY"
        if code := _system_code(link):
            return code
    names = (name for link in _chain(error) for name in class_names(link))
    return next((_CODE_OF_CLASS[name] for name in names if name in _CODE_OF_CLASS), None)


def _chain(error: BaseException) -> Iterator[BaseException]:
    # The context counts even where it is suppressed: httpcore hides the OS error there.
    links = [error]
    for link in links:
        yield link
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for inner in (*members, link.__cause__ or link.__context__):
            if inner is not None and len(links) < _MAX_LINKS:
                links.append(inner)


def class_names(error: BaseException) -> list[str]:
    return [cls.__name__ for cls in type(error).__mro__]


def _system_code(error: BaseException) -> str | None:
    # TLS and resolver errors carry numbers that are not errno values.
    if isinstance(error, ssl.SSLError):
        verify_code = getattr(error, "verify_code", 0)
        return _CERTIFICATE_CODES.get(verify_code) or getattr(error, "reason", None)
    if isinstance(error, socket.gaierror):
        return "EAI_AGAIN" if error.errno == socket.EAI_AGAIN else "ENOTFOUND"
    if isinstance(error, OSError) and type(error).__module__ == "builtins":
        return errno.errorcode.get(error.errno or 0)
    return None
