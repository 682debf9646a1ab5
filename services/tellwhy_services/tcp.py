"""TCP keep-alive, so that a NAT or a firewall does not forget a call that is silent for minutes."""

import socket

# macOS has another name for the idle time.
_TIMINGS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}

KEEP_ALIVE_OPTIONS: list[tuple[int, int, int]] = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _TIMINGS.items()
        if hasattr(socket, name)
    ),
]
