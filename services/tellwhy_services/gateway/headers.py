"""The headers that travel between a caller and an upstream. A `*` stands for any ending."""

import re
from collections.abc import Iterable
from functools import cache

from tellwhy._internal import Protocol
from tellwhy_services.gateway.request import ClientRequest, RawHeaders

# Upstreams choose a prompt cache by the session, and some serve only clients that they know.
_CLIENT_AND_SESSION = (
    *("user-agent", "originator", "x-app", "x-stainless-*", "accept", "accept-language"),
    *("session-id", "session_id", "thread-id", "conversation_id", "x-client-request-id"),
    *("x-session-id", "x-session-affinity", "x-claude-code-*", "x-grok-conv-id"),
)
# On a shared key these would reach into the operator's account, or another caller's answer.
_UP_WITH_OWN_KEY = ("idempotency-key", "http-referer", "x-title")
# A forwarded key's gateway may give a meaning to any header, so all but these travel.
_NEVER_UP = (
    *("connection", "keep-alive", "proxy-*", "te", "trailer", "transfer-encoding", "upgrade"),
    *("http2-settings", "content-length", "content-encoding", "host", "expect", "accept-encoding"),
    *("cookie", "x-request-id", "traceparent", "tracestate", "baggage"),
)

_ALWAYS_DOWN = ("content-type", "content-language", "content-disposition", "openai-poll-after-ms")
_DOWN_WITH_OWN_KEY = ("x-ratelimit-*", "anthropic-ratelimit-*")
# What is about the caller's own key or request. The rest names deployments, addresses and margins.
_DOWN_WITH_FORWARDED_KEY = (
    *("etag", "last-modified", "cache-control", "accept-ranges", "content-range", "retry-after"),
    *("mcp-session-id", "x-litellm-key-*", "x-litellm-call-id", "x-litellm-model-group"),
    *("x-litellm-response-cost", "x-litellm-response-duration-ms", "x-litellm-cache-key"),
    *("x-litellm-applied-guardrails", "x-litellm-version"),
)
_SENDABLE = re.compile(rb"[\t\x20-\x7e\x80-\xff]*")


def headers_up(request: ClientRequest, *, own_key: bool, forwarded: bool) -> list[tuple[str, str]]:
    """Admission has already removed every credential but the one that it judged."""
    matches = (_matcher(_NEVER_UP) if forwarded else _up(request.route.protocol, own_key)).fullmatch
    return [
        (name.decode(), value.decode(errors="replace"))
        for name, value in request.headers
        if bool(matches(name)) is not forwarded and _SENDABLE.fullmatch(value)
    ]


def headers_down(
    headers: RawHeaders, protocol: Protocol, *, own_key: bool, forwarded: bool
) -> list[tuple[bytes, bytes]]:
    """Those of a success. A failure brings back none."""
    matches = _down(protocol, own_key, forwarded).fullmatch
    return [
        (name.lower(), value)
        for name, value in headers
        if matches(name) and _SENDABLE.fullmatch(value)
    ]


@cache
def _up(protocol: Protocol, own_key: bool) -> re.Pattern[bytes]:
    own = (*_UP_WITH_OWN_KEY, *protocol.tenant_headers) if own_key else ()
    return _matcher((*_CLIENT_AND_SESSION, *protocol.request_headers, *own))


@cache
def _down(protocol: Protocol, own_key: bool, forwarded: bool) -> re.Pattern[bytes]:
    own = _DOWN_WITH_OWN_KEY if own_key or forwarded else ()
    theirs = _DOWN_WITH_FORWARDED_KEY if forwarded else ()
    return _matcher((*_ALWAYS_DOWN, *protocol.response_headers, *own, *theirs))


@cache
def _matcher(names: Iterable[str]) -> re.Pattern[bytes]:
    patterns = (re.escape(name).replace(r"\*", ".*") for name in names)
    return re.compile("|".join(patterns).encode(), re.IGNORECASE)
