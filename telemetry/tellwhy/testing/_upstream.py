"""A provider on loopback that speaks every protocol, and answers as it is told."""

import contextlib
import select
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from tellwhy.testing._replies import Received, Reply, succeed

Step = Reply | Callable[[Received], Reply]


class ScriptedUpstream:
    """Succeeds until `script` says otherwise. Use it in a `with` block.

    `url` ends in `/v1`. `requests` lists what arrived, and `abandoned` those of them whose caller
    hung up before the end.
    """

    def __init__(self, port: int = 0) -> None:
        self.requests: list[Received] = []
        self.abandoned: list[Received] = []
        self._scripts: dict[str | None, list[Step]] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.upstream = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def script(self, *steps: Step, key: str | None = None) -> None:
        """Answer with these in order, repeating the last; with none, succeed again.

        With `key`, only requests that present that API key follow this script.
        """
        with self._lock:
            self._scripts[key] = list(steps)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def _reply_to(self, request: Received) -> Reply:
        with self._lock:
            self.requests.append(request)
            steps = self._scripts.get(request.key) or self._scripts.get(None) or [succeed]
            step = steps.pop(0) if len(steps) > 1 else steps[0]
        return step if isinstance(step, Reply) else step(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    upstream: ScriptedUpstream


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        upstream = self.server.upstream
        if upstream._stopped.is_set():
            # A kept-alive connection outlives the listening socket.
            self.close_connection = True
            return
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(self.command, self.path, headers, body)
        try:
            self._send(upstream._reply_to(request))
        except ConnectionError:
            upstream.abandoned.append(request)
            self.close_connection = True

    do_GET = do_DELETE = do_PUT = do_PATCH = do_POST

    def log_message(self, format: str, *args: object) -> None:
        """Stay off stderr."""

    def _send(self, reply: Reply) -> None:
        if reply.status is not None:
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self._send_body(reply)
        while reply.ending == "stall" and not self.server.upstream._stopped.is_set():
            self._pause(0.1)
        if reply.ending != "clean" or reply.status is None:
            self.close_connection = True

    def _send_body(self, reply: Reply) -> None:
        body = reply.body
        if isinstance(body, bytes | str) and reply.ending == "clean":
            self.send_header("content-length", str(len(_bytes(body))))
            self.end_headers()
            self.wfile.write(_bytes(body))
            return
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in [body] if isinstance(body, bytes | str) else body:
            if not isinstance(piece, bytes | str):
                self._pause(piece)
            elif piece:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(_bytes(piece)), _bytes(piece)))
        if reply.ending == "clean":
            self.wfile.write(b"0\r\n\r\n")

    def _pause(self, seconds: float) -> None:
        # A caller sends nothing while it waits, so a readable socket means that it hung up.
        if select.select([self.connection], [], [], seconds)[0]:
            raise ConnectionResetError


def _bytes(piece: bytes | str) -> bytes:
    return piece.encode() if isinstance(piece, str) else piece
