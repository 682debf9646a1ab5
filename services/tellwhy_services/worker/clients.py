"""The sync and async clients: the only part of a call that is written twice."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx2

from tellwhy import describe_failure
from tellwhy._internal import Route
from tellwhy_services.errors import SetupError
from tellwhy_services.network import KEEP_ALIVE_OPTIONS, MAX_REDIRECTS, redirect_target
from tellwhy_services.worker.calls import (
    CHAT,
    EMBEDDINGS,
    Answer,
    EncodedRequest,
    RetriedCall,
    log_problem,
)
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.settings import DEFAULT_TIMEOUT_S, WorkerSettings

Messages = str | Sequence[Mapping[str, Any]]

_CONNECT_TIMEOUT_S = 10.0

Http = TypeVar("Http", httpx2.Client, httpx2.AsyncClient)


class _CallFactory:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._ledger = Ledger(settings.home, log_problem)

    def chat(
        self, messages: Messages, parameters: Mapping[str, Any], *, stream: bool
    ) -> RetriedCall:
        if "stream" in parameters:
            raise TypeError("There is no `stream` argument. Call chat() or chat_stream().")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._call(CHAT, {"messages": messages, **parameters}, stream)

    def embeddings(self, input: object, parameters: Mapping[str, Any]) -> RetriedCall:
        return self._call(EMBEDDINGS, {"input": input, **parameters}, stream=False)

    def _call(self, route: Route, body: Mapping[str, Any], stream: bool) -> RetriedCall:
        request = EncodedRequest.build(route, body, self._settings.model, stream=stream)
        return RetriedCall(request, self._settings, self._ledger)


class Client:
    """Calls a gateway or any OpenAI-compatible server, and raises `tellwhy.Failure`.

    The first four settings default to `TELLWHY_BASE_URL`, `TELLWHY_API_KEY`, `TELLWHY_MODEL` and
    `TELLWHY_HOME`. `timeout` is the longest silence, in seconds. `sleep` waits between attempts.

    A failure has been retried, logged and entered in the health ledger by the time it is raised,
    so do none of that again. Keyword arguments of a call, `model` included, go into its body.
    """

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        model: str | None = None,
        home: Path | str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        settings = WorkerSettings.load(base_url, api_key, model, home)
        self._calls = _CallFactory(settings)
        self._http = open_http(httpx2.Client, settings, timeout)
        self._sleep = sleep

    def chat(self, messages: Messages, **parameters: Any) -> Answer:
        """A string stands for one user message."""
        [answer] = self._send(self._calls.chat(messages, parameters, stream=False))
        return answer

    def chat_stream(self, messages: Messages, **parameters: Any) -> Generator[Answer, None, None]:
        """A stream that breaks raises. It is retried only until its first chunk."""
        return self._send(self._calls.chat(messages, parameters, stream=True))

    def embeddings(self, input: str | Sequence[Any], **parameters: Any) -> Answer:
        [answer] = self._send(self._calls.embeddings(input, parameters))
        return answer

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: RetriedCall) -> Generator[Answer, None, None]:
        return exchange(self._http, call, self._sleep)


class AsyncClient:
    """`Client` for asyncio."""

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        model: str | None = None,
        home: Path | str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        sleep: Callable[[float], Awaitable[object]] = asyncio.sleep,
    ) -> None:
        settings = WorkerSettings.load(base_url, api_key, model, home)
        self._calls = _CallFactory(settings)
        self._http = open_http(httpx2.AsyncClient, settings, timeout)
        self._sleep = sleep

    async def chat(self, messages: Messages, **parameters: Any) -> Answer:
        call = self._calls.chat(messages, parameters, stream=False)
        [answer] = [answer async for answer in self._send(call)]
        return answer

    def chat_stream(self, messages: Messages, **parameters: Any) -> AsyncGenerator[Answer, None]:
        return self._send(self._calls.chat(messages, parameters, stream=True))

    async def embeddings(self, input: str | Sequence[Any], **parameters: Any) -> Answer:
        call = self._calls.embeddings(input, parameters)
        [answer] = [answer async for answer in self._send(call)]
        return answer

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _send(self, call: RetriedCall) -> AsyncGenerator[Answer, None]:
        return exchange_async(self._http, call, self._sleep)


def open_http(kind: type[Http], settings: WorkerSettings, timeout: float) -> Http:
    try:
        return kind(
            headers={
                "authorization": f"Bearer {settings.api_key}",
                "content-type": "application/json",
                "user-agent": "tellwhy-worker",
            },
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_S)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        )
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise SetupError(
            f"The HTTP client cannot start: {describe_failure(error, max_length=200)} "
            "Check the proxy variables and SSL_CERT_FILE."
        ) from None


def exchange(
    http: httpx2.Client, call: RetriedCall, sleep: Callable[[float], object]
) -> Generator[Answer, None, None]:
    with call:
        while True:
            try:
                with call.attempt() as headers:
                    response = http.send(_build(http, call, headers), stream=True)
                    for _ in range(MAX_REDIRECTS):
                        if following := _redirected(response):
                            response.close()
                            response = http.send(following, stream=True)
                with closing(response):
                    call.start_reading(response)
                    for chunk in response.iter_bytes():
                        yield from call.feed(chunk)
                        if call.has_read_enough:
                            break
                yield from call.close()
                break
            except Exception as error:
                wait = call.failed(error)
            if wait is None:
                break
            sleep(wait)
    call.finish()


async def exchange_async(
    http: httpx2.AsyncClient, call: RetriedCall, sleep: Callable[[float], Awaitable[object]]
) -> AsyncGenerator[Answer, None]:
    with call:
        while True:
            try:
                with call.attempt() as headers:
                    response = await http.send(_build(http, call, headers), stream=True)
                    for _ in range(MAX_REDIRECTS):
                        if following := _redirected(response):
                            await response.aclose()
                            response = await http.send(following, stream=True)
                async with aclosing(response):
                    call.start_reading(response)
                    async for chunk in response.aiter_bytes():
                        for answer in call.feed(chunk):
                            yield answer
                        if call.has_read_enough:
                            break
                for answer in call.close():
                    yield answer
                break
            except Exception as error:
                wait = call.failed(error)
            if wait is None:
                break
            await sleep(wait)
    # The ledger may wait for its lock.
    await asyncio.to_thread(call.finish)


def _build(
    http: httpx2.Client | httpx2.AsyncClient, call: RetriedCall, headers: dict[str, str]
) -> httpx2.Request:
    trace = _keep_alive if isinstance(http, httpx2.Client) else _keep_alive_async
    return http.build_request(
        "POST", call.url, content=call.request.content, headers=headers, extensions={"trace": trace}
    )


def _redirected(response: httpx2.Response) -> httpx2.Request | None:
    sent, following = response.request, response.next_request
    if following is None:
        return None
    allowed = redirect_target(sent.method, str(sent.url), response.status_code, str(following.url))
    return following if allowed else None


def _keep_alive(event: str, facts: Mapping[str, Any]) -> None:
    """A transport of our own could set these, but httpx would then ignore the proxy settings."""
    if event.endswith(".connect_tcp.complete"):
        connection = facts["return_value"].get_extra_info("socket")
        for option in KEEP_ALIVE_OPTIONS:
            with suppress(OSError):
                connection.setsockopt(*option)


async def _keep_alive_async(event: str, facts: Mapping[str, Any]) -> None:
    _keep_alive(event, facts)
