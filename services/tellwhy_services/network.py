"""What servers and clients share of the network: limits, TCP keep-alive and redirects."""

import re
import socket

from yarl import URL

MAX_HEAD_BYTES = 256 << 10
# Two things that our server may put in an ASGI scope: a future that ends if the client hangs up,
# which saves a task, and a function that sends a chunk of the response with no `await`.
HANG_UP = "tellwhy.hang_up"
WRITE_CHUNK = "tellwhy.write_chunk"

# LiteLLM's paths for our probes, which load balancers and monitors go on asking after a cutover.
PROBE_OF_ALIAS = {
    "/health/liveliness": "/healthz",
    "/health/liveness": "/healthz",
    "/health/readiness": "/readyz",
}

MAX_REDIRECTS = 5
# Such an address is sent exactly as it came, because it may be signed.
_SENDABLE = re.compile(r"[!-~]+")
# macOS has another name for the idle time.
_TIMINGS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}

# So that a NAT or a firewall does not forget a call that is silent for minutes.
KEEP_ALIVE_OPTIONS: list[tuple[int, int, int]] = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _TIMINGS.items()
        if hasattr(socket, name)
    ),
]


def redirect_target(method: str, url: str | URL, status: int, location: str | None) -> URL | None:
    """Where to go next: never to another server, as the key and the prompt would go there too.

    After a 303, ask with GET. Some hosts answer so when a call is slow, and keep its result.
    """
    # Clients turn a POST into a GET after 301 or 302, and no model answers that.
    if not (location and (status in (303, 307, 308) or (status in (301, 302) and method == "GET"))):
        return None
    try:
        here = URL(url, encoded=True)
        there = here.join(URL(location, encoded=bool(_SENDABLE.fullmatch(location))))
        places = [(one.scheme, one.host, one.port) for one in (here, there)]
    except ValueError:
        return None
    is_upgrade = places == [("http", here.host, 80), ("https", here.host, 443)]
    return there.with_user(None) if places[0] == places[1] or is_upgrade else None
