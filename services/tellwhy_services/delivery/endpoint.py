"""One URL that a sink calls: with a deadline, no redirects and a bounded read.

This is aiohttp and not httpx, whose instrumentation would put a secret path into spans.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import aiohttp
from yarl import URL

from tellwhy import diagnose
from tellwhy_services.delivery import faults
from tellwhy_services.delivery.sink import TIMEOUT_S, SinkFault
from tellwhy_services.gateway.upstream import TRANSPORT_ERRORS, read_up_to
from tellwhy_services.settings.base import is_loopback

_LONGEST_ANSWER = 16_384


class Call(NamedTuple):
    body: bytes | None = None
    headers: Mapping[str, str] | None = None
    method: str = "POST"


class Answer(NamedTuple):
    status: int
    text: str
    wait_s: float | None

    def refusal(self) -> SinkFault:
        return faults.refusal(*self)


class Endpoint:
    def __init__(self, url: str, timeout_s: float = TIMEOUT_S) -> None:
        self._url = URL(url)
        self._timeout_s = timeout_s
        self._runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._session: aiohttp.ClientSession | None = None

    def call(self, call: Call) -> Answer:
        """Raises `SinkFault` if no answer comes."""
        (outcome,) = self.call_together([call])
        if isinstance(outcome, SinkFault):
            raise outcome
        return outcome

    def call_together(self, calls: Sequence[Call]) -> list[Answer | SinkFault]:
        async def together() -> list[Answer | SinkFault]:
            return await asyncio.gather(*map(self._call, calls))

        return self._runner.run(together())

    def probe(self) -> str:
        status = self.call(Call(method="HEAD")).status
        return f"{self._url.origin()} is reachable (it answers HEAD with {status})."

    def close(self) -> None:
        if self._session:
            self._runner.run(self._session.close())
        self._runner.close()

    async def _call(self, call: Call) -> Answer | SinkFault:
        self._session = self._session or self._open_session()
        try:
            async with self._session.request(
                call.method, self._url, data=call.body, headers=call.headers, allow_redirects=False
            ) as response:
                body = (await read_up_to(response, _LONGEST_ANSWER))[:_LONGEST_ANSWER]
        except TRANSPORT_ERRORS as error:
            return faults.no_answer(error)
        hint = response.headers.get("retry-after")
        told = diagnose(429, "", {"retry-after": hint}) if hint else None
        wait_s = told.retry_after if told else None
        return Answer(response.status, body.decode(errors="replace"), wait_s)

    def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # The loop stands still between calls, and so does not see an idle connection close.
            connector=aiohttp.TCPConnector(keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": "tellwhy", "content-type": "application/json"},
            trust_env=not is_loopback(self._url.host or ""),
        )
