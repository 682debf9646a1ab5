"""Sending, reading and waiting: the only part of a call that is written twice."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, closing
from typing import TypeVar

import httpx2

from tellwhy import describe_failure
from tellwhy_services.errors import SetupError
from tellwhy_services.worker.answers import Answer
from tellwhy_services.worker.calls import Call
from tellwhy_services.worker.settings import Settings

_CONNECT_TIMEOUT_S = 10.0

Http = TypeVar("Http", httpx2.Client, httpx2.AsyncClient)


def open_http(kind: type[Http], settings: Settings, timeout: float) -> Http:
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
    http: httpx2.Client, call: Call, sleep: Callable[[float], object]
) -> Generator[Answer, None, None]:
    with call:
        while True:
            try:
                with call.attempt() as headers:
                    response = http.send(_build(http, call, headers), stream=True)
                with closing(response):
                    reader = call.reader_for(response)
                    for chunk in response.iter_bytes():
                        yield from call.deliver(reader.feed(chunk))
                        if reader.is_done:
                            break
                yield from call.deliver(reader.close())
                break
            except Exception as error:
                wait = call.failed(error)
            if wait is None:
                break
            sleep(wait)
    call.finish()


async def exchange_async(
    http: httpx2.AsyncClient, call: Call, sleep: Callable[[float], Awaitable[object]]
) -> AsyncGenerator[Answer, None]:
    with call:
        while True:
            try:
                with call.attempt() as headers:
                    response = await http.send(_build(http, call, headers), stream=True)
                async with aclosing(response):
                    reader = call.reader_for(response)
                    async for chunk in response.aiter_bytes():
                        for answer in call.deliver(reader.feed(chunk)):
                            yield answer
                        if reader.is_done:
                            break
                for answer in call.deliver(reader.close()):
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
    http: httpx2.Client | httpx2.AsyncClient, call: Call, headers: dict[str, str]
) -> httpx2.Request:
    return http.build_request("POST", call.url, content=call.request.content, headers=headers)
