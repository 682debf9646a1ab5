"""The door for ASGI apps."""

import asyncio
from collections.abc import Awaitable, Callable

from tellwhy._diagnosis.describe import class_names
from tellwhy._errors.failure import Failure
from tellwhy._runtime.export import flush
from tellwhy._work.asgi_response import Message, Responder, Scope, Send
from tellwhy._work.http import WORK_KEY, HttpDoor

Receive = Callable[[], Awaitable[Message]]


class Middleware(HttpDoor):
    """Wrap an ASGI app, or pass this class to `add_middleware`.

    Every response gets `x-request-id`. A raised `Failure`, the error of a model call, a crash and
    FastAPI's validation error become the envelope and one log line; other responses are left
    alone. Only a service behind another one should `trust_request_id`. Paths in `untraced`, such
    as health checks, get no span and, short of a crash, no log line.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, _flushing_at_shutdown(send))
            return
        if scope["type"] != "http" or WORK_KEY in scope:
            await self.app(scope, receive, send)
            return
        scheme, headers = scope.get("scheme", "http"), dict(scope["headers"])
        lifecycle = self._begin(scope["method"], scope["path"], scheme, headers)
        scope[WORK_KEY] = lifecycle.work
        # Without this, a FastAPI app inside us starts a second server span in a trace of its own.
        scope.setdefault("fastapi.telemetry", None)
        responder = Responder(self.app, scope, send, lifecycle)

        async def watching_receive() -> Message:
            message = await receive()
            lifecycle.is_cancelled |= message["type"] == "http.disconnect"
            return message

        with lifecycle:
            try:
                await self.app(scope, watching_receive, responder.send)
                await responder.release()
            except asyncio.CancelledError:
                lifecycle.is_cancelled = True
                raise
            except Exception as error:
                if _is_disconnect(error):
                    lifecycle.is_cancelled = True
                else:
                    await responder.fail(lifecycle.caught(error))
                if isinstance(error, Failure):
                    # The work keeps its failure, and these would keep every frame and body with it.
                    error.__traceback__ = error.__context__ = None
            finally:
                responder.finish()
                lifecycle.end()


def _is_disconnect(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_is_disconnect, error.exceptions))
    return "ClientDisconnect" in class_names(error)


def _flushing_at_shutdown(send: Send) -> Send:
    # uvicorn raises SIGTERM again when it has stopped, so exit handlers never run.
    async def flushing_send(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            await asyncio.to_thread(flush)
        await send(message)

    return flushing_send
