"""One URL that a sink calls, with a deadline, no redirects and a bounded read; and its failures.

This is aiohttp, on a loop of its own. httpx has no deadline for a whole call, so a receiver that
answers a byte at a time would hold a sink for ever. Its spans would also show a secret path.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import aiohttp
from yarl import URL

from tellwhy import describe_failure, diagnose
from tellwhy._internal import diagnose_transport
from tellwhy_services.advice import what_to_check
from tellwhy_services.delivery.sink import REFUSED_ADVICE, TIMEOUT_S, SinkError
from tellwhy_services.settings.base import is_loopback

_MAX_RESPONSE_BYTES = 16_384
# These speak of what was sent. Any other status speaks of the sink or its secret.
REFUSING_STATUSES = (400, 409, 413, 415, 422)
_CREDENTIALS = "Check that the sink's secret is the one that the receiver knows."
_BY_STATUS = {
    401: _CREDENTIALS,
    403: _CREDENTIALS,
    404: "Check the sink's url.",
    405: "Check the sink's url: it must take POST.",
    410: "Sending has stopped. To go on, test or resume the sink, or restart.",
    429: "It is tried again later. If this lasts, raise the receiver's rate limit.",
}
_BY_CLASS = {
    2: "Check the sink's url: something else answers there.",
    3: "Redirects are not followed. Set the sink's url to the final address.",
}


class SinkRequest(NamedTuple):
    body: bytes | None = None
    headers: Mapping[str, str] | None = None
    method: str = "POST"


class SinkResponse(NamedTuple):
    status: int
    text: str
    wait_s: float | None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def error(self) -> SinkError:
        return error_of(*self)


class Endpoint:
    def __init__(self, url: str, timeout_s: float = TIMEOUT_S) -> None:
        self._url = URL(url)
        self._timeout_s = timeout_s
        self._runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._session: aiohttp.ClientSession | None = None

    def call(self, call: SinkRequest) -> SinkResponse:
        """Raises `SinkError` if no answer comes."""
        (outcome,) = self.call_together([call])
        if isinstance(outcome, SinkError):
            raise outcome
        return outcome

    def call_together(self, calls: Sequence[SinkRequest]) -> list[SinkResponse | SinkError]:
        async def together() -> list[SinkResponse | SinkError]:
            return await asyncio.gather(*map(self._call, calls))

        return self._runner.run(together())

    def probe(self) -> str:
        status = self.call(SinkRequest(method="HEAD")).status
        return f"{self._url.origin()} is reachable (it answers HEAD with {status})."

    def close(self) -> None:
        if self._session:
            self._runner.run(self._session.close())
        self._runner.close()

    async def _call(self, call: SinkRequest) -> SinkResponse | SinkError:
        self._session = self._session or self._open_session()
        try:
            async with self._session.request(
                call.method, self._url, data=call.body, headers=call.headers, allow_redirects=False
            ) as response:
                body = await _read_head(response.content)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            return no_answer(error)
        hint = response.headers.get("retry-after")
        told = diagnose(429, "", {"retry-after": hint}) if hint else None
        wait_s = told.retry_after if told else None
        return SinkResponse(response.status, body.decode(errors="replace"), wait_s)

    def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # The loop stands still between calls, and so does not see an idle connection close.
            connector=aiohttp.TCPConnector(keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": "tellwhy", "content-type": "application/json"},
            trust_env=not is_loopback(self._url.host or ""),
        )


async def _read_head(body: aiohttp.StreamReader) -> bytes:
    try:
        return await body.readexactly(_MAX_RESPONSE_BYTES)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


def error_of(status: int, body: str, wait_s: float | None = None) -> SinkError:
    found = diagnose(status, body) if body.strip() else None
    problem = f"It answered with {found.detail if found else f'status {status}'}"
    advice = _BY_STATUS.get(status) or _BY_CLASS.get(status // 100, "Check the receiver's log.")
    return SinkError(problem, advice, wait_s=wait_s, gone=status == 410)


def refusal_of(status: int, body: str) -> SinkError:
    return SinkError(error_of(status, body).problem, REFUSED_ADVICE)


def no_answer(error: BaseException) -> SinkError:
    code = diagnose_transport(error).transport_code
    if code == "ETIMEDOUT":
        problem = f"It did not answer within {TIMEOUT_S} s (ETIMEDOUT)"
        return SinkError(problem, "Check the firewall, and that the receiver answers at once.")
    advice = what_to_check(None, code, service="tellwhy", url="the sink's url")
    problem = describe_failure(error, type(error).__name__, 300)
    return SinkError(problem, advice or "Check that an HTTP server answers at the sink's url.")
