"""What an operator is told of a failure: a summary, and what to check."""

from typing import NamedTuple

from tellwhy import Cause, Reason
from tellwhy._internal import REASONS, GatewayReason


class _Advice(NamedTuple):
    summary: str
    advice: str


# A network failure says more than its reason does.
_TRANSPORT = {
    "ECONNREFUSED": _Advice(
        "The upstream refused the connection",
        "Check the port in base_url, and that the server is running.",
    ),
    "ENOTFOUND": _Advice(
        "The upstream's host name does not resolve",
        "Check the host name in base_url: it does not resolve.",
    ),
    "EAI_AGAIN": _Advice(
        "The DNS resolver did not answer",
        "Check this machine's DNS resolver, then the host name in base_url.",
    ),
    "ETIMEDOUT": _Advice(
        "The upstream did not answer in time",
        "Check the firewall and the route to the host. If it connects but stays silent, check "
        "the server's load and gateway.timeout_s.",
    ),
    "EHOSTUNREACH": _Advice(
        "There is no route to the upstream's host",
        "Check the address in base_url, the route to it and the firewall.",
    ),
    "ENETUNREACH": _Advice(
        "The upstream's network cannot be reached",
        "Check this machine's network and the firewall.",
    ),
    "ECONNRESET": _Advice(
        "The connection to the upstream was cut",
        "The connection was cut. Check the server's log, and any proxy's idle timeout.",
    ),
    "EPIPE": _Advice(
        "The upstream closed the connection during the upload",
        "The server closed during the upload. Check its limit on request size, and its log.",
    ),
    "EPROXY": _Advice(
        "The proxy did not reach the upstream",
        "Check the proxy in HTTPS_PROXY or HTTP_PROXY, or exempt the host in NO_PROXY.",
    ),
    "EMFILE": _Advice(
        "The gateway has run out of open files",
        "The gateway has run out of file descriptors. Raise its limit on open files.",
    ),
    "WRONG_VERSION_NUMBER": _Advice(
        "The upstream's port does not speak TLS",
        "The port does not speak TLS. Check the port, or use http://.",
    ),
}
_CERTIFICATE = _Advice(
    "The upstream's certificate is not trusted",
    "Check the upstream's certificate: its dates, its host name and who signed it. "
    "To trust a private authority, set SSL_CERT_FILE.",
)
_ADVICE_FOR_OWN_KEY: dict[str | None, str] = {
    Reason.KEY_CAP: (
        "To give the account more, raise its key's limit at the provider. It works at once."
    ),
    Reason.BAD_KEY: (
        "The provider refuses this account's own key. If you hold that key for the account, "
        "replace it: `tellwhy accounts set ACCOUNT --upstream-key-env VARIABLE`."
    ),
}
# Another service may name a cause and no reason.
_SUMMARY_OF_CAUSE: dict[str | None, str] = {
    Cause.QUOTA: "An allowance or a balance is spent",
    Cause.RATE: "A rate limit was reached",
    Cause.CREDENTIAL: "A key was refused",
    Cause.REQUEST: "The request cannot be served as it was sent",
    Cause.OUTAGE: "The upstream is unavailable",
}


def summarise(reason: str | None, cause: str | None, transport_code: str | None = None) -> str:
    row = _row(reason, transport_code)
    return row.summary if row else _SUMMARY_OF_CAUSE.get(cause, "The request failed")


def what_to_check(
    reason: str | None, transport_code: str | None = None, *, own_key: bool = False
) -> str | None:
    if own_key and reason in _ADVICE_FOR_OWN_KEY:
        return _ADVICE_FOR_OWN_KEY[reason]
    row = _row(reason, transport_code)
    return row.advice if row else None


def _row(reason: str | None, transport_code: str | None) -> _Advice | Reason | GatewayReason | None:
    code = transport_code or ""
    if "CERT" in code or "SIGNATURE" in code:
        return _CERTIFICATE
    return _TRANSPORT.get(code) or REASONS.get(reason or "")
