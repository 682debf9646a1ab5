"""Names a network failure by its root, whichever HTTP library wrapped it."""

import errno
import socket
import ssl
from collections.abc import Iterator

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


def transport_code(error: BaseException) -> str | None:
    """A code such as `ECONNREFUSED`, or None if this is no network failure."""
    for link in _chain(error):
        if not _PROXY_CLASSES.isdisjoint(_class_names(link)):
            return "EPROXY"
        if code := _system_code(link):
            return code
    names = (name for link in _chain(error) for name in _class_names(link))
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


def _class_names(error: BaseException) -> list[str]:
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
