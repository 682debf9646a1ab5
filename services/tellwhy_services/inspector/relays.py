"""Whether a request on loopback may have been relayed by a proxy or a tunnel."""

import os
import socket
import struct
import sys
from ipaddress import ip_address
from urllib.parse import SplitResult, urlsplit

from starlette.requests import HTTPConnection

from tellwhy_services.settings.base import is_loopback

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "x-envoy-", "cf-", "tailscale-")
# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_UID_OFFSET = 80


def is_proxied(request: HTTPConnection) -> bool:
    """By what proxies put in a request. nginx adds no header by default, but speaks HTTP/1.0."""
    return (
        request.scope.get("http_version") == "1.0"
        or not is_loopback(host_of(request).hostname or "")
        or any(name.startswith(_PROXY_HEADERS) for name in request.headers)
    )


def may_be_tunnelled(request: HTTPConnection) -> bool:
    """For relays that add nothing: they listen on another port, or run as another system user."""
    server, client = request.scope.get("server"), request.scope.get("client")
    if not (server and client):
        return False
    if (host_of(request).port or 80) != server[1]:
        return True
    return _socket_owner(client, server) not in (None, os.getuid())


def host_of(request: HTTPConnection) -> SplitResult:
    return split_url(f"//{request.headers.get('host', '')}")


def split_url(url: str) -> SplitResult:
    """Empty for a malformed one."""
    try:
        parts = urlsplit(url)
        return parts if parts.port != 0 else urlsplit("")
    except ValueError:
        return urlsplit("")


def _socket_owner(source: tuple[str, int], target: tuple[str, int]) -> int | None:
    """The uid of a local TCP socket, as `ss -e` finds it. None where the kernel does not say."""
    if sys.platform != "linux":
        return None
    try:
        addresses = ip_address(source[0]).packed, ip_address(target[0]).packed
        family = socket.AF_INET if len(addresses[0]) == 4 else socket.AF_INET6
        # inet_diag_req_v2, for any state and interface, and with no cookie.
        query = struct.pack("=BBxxi", family, socket.IPPROTO_TCP, -1)
        query += struct.pack("!HH16s16sIq", source[1], target[1], *addresses, 0, -1)
        header = struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            answer = kernel.recv(1024, socket.MSG_DONTWAIT)
    except (OSError, ValueError):
        return None
    if struct.unpack_from("=H", answer, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    return int(struct.unpack_from("=I", answer, _UID_OFFSET)[0])
