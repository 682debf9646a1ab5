"""The sync and async clients."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx2

from tellwhy_services.worker.answers import Answer
from tellwhy_services.worker.calls import Call, log_problem
from tellwhy_services.worker.exchange import exchange, exchange_async, open_http
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.requests import CHAT, EMBEDDINGS, Request
from tellwhy_services.worker.settings import DEFAULT_TIMEOUT_S, Settings

Messages = str | Sequence[Mapping[str, Any]]


class _Calls:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ledger = Ledger(settings.home, log_problem)

    def chat(self, messages: Messages, parameters: Mapping[str, Any], *, stream: bool) -> Call:
        if "stream" in parameters:
            raise TypeError("There is no `stream` argument. Call chat() or chat_stream().")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._call(CHAT, {"messages": messages, **parameters}, stream)

    def embeddings(self, input: object, parameters: Mapping[str, Any]) -> Call:
        return self._call(EMBEDDINGS, {"input": input, **parameters}, stream=False)

    def _call(self, route: str, body: Mapping[str, Any], stream: bool) -> Call:
        request = Request.build(route, body, self._settings.model, stream=stream)
        return Call(request, self._settings, self._ledger)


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
        settings = Settings.load(base_url, api_key, model, home)
        self._calls = _Calls(settings)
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

    def _send(self, call: Call) -> Generator[Answer, None, None]:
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
        settings = Settings.load(base_url, api_key, model, home)
        self._calls = _Calls(settings)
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

    def _send(self, call: Call) -> AsyncGenerator[Answer, None]:
        return exchange_async(self._http, call, self._sleep)
