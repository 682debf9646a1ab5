"""The sockets to upstreams, and whether one that was lost was already dead when we used it."""

import contextlib
import errno
import os
import socket
import struct
import sys
import time
from contextvars import ContextVar
from typing import Any, Self

import aiohttp

from tellwhy_services.network import KEEP_ALIVE_OPTIONS

# `tcpi_rtt` and `tcpi_bytes_acked` in Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("68xI48xQ")
# A busy server may close an idle socket this long after our request has reached its kernel.
_CLOSE_LAG_S = 0.1


class SocketWatch:
    """Inside `with`, it follows the kept-alive socket that this task's request goes out on."""

    def __init__(self) -> None:
        self.is_new = False
        self._duplicate: int | None = None
        self._bytes_acked = 0
        self._reset_by = 0.0

    def __enter__(self) -> Self:
        self._token = _watch.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()
        _watch.reset(self._token)

    def forget(self) -> None:
        if self._duplicate is not None:
            os.close(self._duplicate)
        self.is_new, self._duplicate, self._reset_by = False, None, 0

    def follow(self, sock: socket.socket) -> None:
        round_trip_us, self._bytes_acked = _tcp_info(sock)
        self._reset_by = time.monotonic() + round_trip_us / 1e6 + _CLOSE_LAG_S
        if self._bytes_acked:
            # The event loop closes its own descriptor before we hear of an error.
            with contextlib.suppress(OSError):
                duplicate = os.dup(sock.fileno())
                # The lowest free number is given out, so a high one means that files are scarce.
                if duplicate < os.sysconf("SC_OPEN_MAX") // 2:
                    self._duplicate = duplicate
                else:
                    os.close(duplicate)

    def was_already_dead(self, error: aiohttp.ClientConnectionError) -> bool:
        """Whether the upstream closed it without reading the request, which is then safe to resend.

        A closed socket acknowledges nothing. One that is closed with the request still in its
        buffer sends a reset. So may a server that aborts its work, but not this soon.
        """
        if self._duplicate is not None:
            with socket.socket(fileno=self._duplicate) as sock:
                self._duplicate = None
                if _tcp_info(sock)[1] == self._bytes_acked:
                    return True
        is_reset = isinstance(error, OSError) and error.errno in (errno.ECONNRESET, errno.EPIPE)
        return is_reset and time.monotonic() < self._reset_by


_watch: ContextVar[SocketWatch | None] = ContextVar("tellwhy.socket_watch", default=None)


class Connector(aiohttp.TCPConnector):
    def __init__(self, *, force_close: bool = False) -> None:
        # The gateway's own capacity is the limit. A smaller pool would queue streams unseen.
        super().__init__(limit=0, force_close=force_close, socket_factory=_new_socket)

    async def connect(self, *args: Any, **kwargs: Any) -> Any:
        if watch := _watch.get():
            watch.forget()
        connection = await super().connect(*args, **kwargs)
        if watch and not watch.is_new and connection.transport:
            if sock := connection.transport.get_extra_info("socket"):
                watch.follow(sock)
        return connection


def _new_socket(address: tuple[Any, ...]) -> socket.socket:
    if watch := _watch.get():
        watch.is_new = True
    sock = socket.socket(*address[:3])
    for option in KEEP_ALIVE_OPTIONS:
        sock.setsockopt(*option)
    return sock


def _tcp_info(sock: socket.socket) -> tuple[int, ...]:
    """The round trip in microseconds and the bytes acknowledged, or zeros if they are unknown."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            raw = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            return _TCP_INFO.unpack(raw)
    return 0, 0
