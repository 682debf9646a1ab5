"""Whether each upstream can be reached, speaks the API and takes its key."""

import asyncio

import aiohttp

from tellwhy import Cause, Diagnosis, diagnose
from tellwhy._internal import find_route, what_to_check
from tellwhy_services.doctor.check import Check, State
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.downstream import ClientRequest
from tellwhy_services.gateway.upstream import (
    TRANSPORT_ERRORS,
    Upstream,
    diagnose_aiohttp,
    open_session,
    read_up_to,
)
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import ConnectionSection

_TIMEOUT_S = 10
_MAX_ANSWER_BYTES = 64 << 20
_NO_SUCH_ROUTE = (404, 405)


def check_connections(settings: Settings) -> list[Check]:
    async def check_all() -> list[Check]:
        async with open_session() as session:
            return await asyncio.gather(*(_check(session, one) for one in settings.connections))

    return asyncio.run(check_all())


async def _check(session: aiohttp.ClientSession, section: ConnectionSection) -> Check:
    name = f"connection {section.name}"
    try:
        upstream = Upstream(section)
        _, listing = await _ask(session, upstream, "models", None)
        # Many servers list their models for anyone. An empty request tries the key at no cost.
        status, chat = await _ask(session, upstream, "chat/completions", b"{}")
    except SetupError as error:
        return Check(name, State.FAULT, str(error))
    except TRANSPORT_ERRORS as error:
        diagnosis, code = diagnose_aiohttp(error, _TIMEOUT_S)
        return Check(name, State.FAULT, diagnosis.detail, what_to_check(diagnosis.reason, code))
    return Check(name, *_verdict(section, listing, status, chat))


def _verdict(
    section: ConnectionSection, listing: Diagnosis | None, status: int, chat: Diagnosis | None
) -> tuple[State, str, str | None]:
    if chat and chat.cause is Cause.CREDENTIAL and not section.api_key_env:
        advice = "Set api_key_env, unless every account has its own upstream key."
        return State.FAULT, chat.detail, advice
    if chat and chat.cause in (Cause.CREDENTIAL, Cause.QUOTA):
        return State.FAULT, chat.detail, what_to_check(chat.reason)
    if not listing:
        return State.OK, "it answers, and refuses no key", None
    if status in _NO_SUCH_ROUTE:
        return State.FAULT, listing.detail, what_to_check("unusable_response")
    if not chat or chat.cause is Cause.REQUEST:
        return State.OK, "it answers and refuses no key, but does not list its models", None
    state = State.WARNING if listing.cause is Cause.RATE else State.FAULT
    return state, listing.detail, what_to_check(listing.reason)


async def _ask(
    session: aiohttp.ClientSession, upstream: Upstream, path: str, body: bytes | None
) -> tuple[int, Diagnosis | None]:
    route, _ = find_route("GET" if body is None else "POST", f"/v1/{path}")
    assert route
    request = ClientRequest(route, path, body=body)
    async with asyncio.timeout(_TIMEOUT_S), await upstream.send(session, request) as response:
        answer = await read_up_to(response, _MAX_ANSWER_BYTES)
    return response.status, diagnose(response.status, answer, response.headers)
