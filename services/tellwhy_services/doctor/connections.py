"""Whether each upstream can be reached, which protocols it speaks, and how it treats keys.

A probe is a request with an empty body. It names no model and holds no prompt, so it costs nothing.
"""

import asyncio
import json
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp

from tellwhy import Cause, Diagnosis, Reason, diagnose
from tellwhy._internal import PROTOCOLS, Route
from tellwhy_services.advice import what_to_check
from tellwhy_services.doctor.check import CheckResult, State
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.request import ClientRequest
from tellwhy_services.gateway.upstream import (
    TRANSPORT_ERRORS,
    Upstream,
    diagnose_aiohttp,
    open_session,
    read_up_to,
)
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import OPTIONAL_PROTOCOLS, ConnectionSection

_TIMEOUT_S = 10
_MAX_BODY_BYTES = 64 << 20
_NO_SUCH_ROUTE = (404, 405, 501)
_ANTHROPIC_VERSION = b"2023-06-01"
_WORDS_OF_LITELLM = re.compile(rb"litellm|token_not_found_in_db|no_db_connection", re.IGNORECASE)


class _ProbeResponse(NamedTuple):
    status: int
    diagnosis: Diagnosis | None
    is_litellm: bool

    @property
    def detail(self) -> str:
        return self.diagnosis.detail if self.diagnosis else f"status {self.status}"

    @property
    def cause(self) -> Cause | None:
        return self.diagnosis.cause if self.diagnosis else None

    @property
    def refuses_key(self) -> bool:
        return self.cause in (Cause.CREDENTIAL, Cause.QUOTA)

    def same_as(self, other: "_ProbeResponse") -> bool:
        return bool(self.diagnosis) and (self.status, self.detail) == (other.status, other.detail)


class _Probes(NamedTuple):
    """The responses to one key. `control` is from a route that no server has."""

    listing: _ProbeResponse
    control: _ProbeResponse
    by_protocol: dict[str, _ProbeResponse]

    def speaks(self, protocol: str) -> bool | None:
        """None if its response does not tell."""
        response = self.by_protocol[protocol]
        if not response.diagnosis or response.diagnosis.reason is Reason.UNKNOWN_MODEL:
            return True
        # A 2xx that equals the control's is a web site's catch-all page.
        is_page = 200 <= response.status < 300 and response.same_as(self.control)
        if is_page or response.status in _NO_SUCH_ROUTE:
            return False
        if response.refuses_key:
            return True if self.control.status in _NO_SUCH_ROUTE else None
        # Some servers report a missing parameter as a 500.
        was_read = response.cause is Cause.REQUEST or response.status == 500
        return True if was_read and not response.same_as(self.control) else None

    def of_possible_protocols(self, section: ConnectionSection) -> dict[str, _ProbeResponse]:
        names = (name for name in section.protocols if self.speaks(name) is not False)
        return {name: self.by_protocol[name] for name in names}


def check_connections(settings: Settings) -> list[CheckResult]:
    async def check_all() -> list[list[CheckResult]]:
        async with open_session() as session:
            return await asyncio.gather(*(_check(session, one) for one in settings.connections))

    return [check for checks in asyncio.run(check_all()) for check in checks]


async def _check(session: aiohttp.ClientSession, section: ConnectionSection) -> list[CheckResult]:
    name = f"connection {section.name}"
    try:
        upstream = Upstream(section)
        shared = await _probe_all(session, upstream, None) if upstream.has_shared_key else None
        made_up_key = f"sk-tellwhy-doctor-{secrets.token_hex(16)}"
        made_up = await _probe_all(session, upstream, made_up_key) if section.forward_keys else None
    except SetupError as error:
        return [CheckResult(name, State.FAULT, str(error))]
    except TRANSPORT_ERRORS as error:
        diagnosis = diagnose_aiohttp(error, _TIMEOUT_S)
        advice = what_to_check(diagnosis.reason, diagnosis.transport_code)
        return [CheckResult(name, State.FAULT, diagnosis.detail, advice)]
    return list(_checks(name, section, shared, made_up))


def _checks(
    name: str, section: ConnectionSection, shared: _Probes | None, made_up: _Probes | None
) -> Iterator[CheckResult]:
    probes = shared or made_up
    assert probes
    if not any(probes.speaks(one) is not False for one in probes.by_protocol):
        found = probes.by_protocol[section.protocols[0]].detail
        yield CheckResult(name, State.FAULT, found, what_to_check(Reason.UNUSABLE_RESPONSE))
        return
    reached = _check_shared_key(name, section, shared) if shared else None
    yield reached or CheckResult(name, State.OK, "it answers")
    if reached and reached.state is State.FAULT:
        return
    yield _check_protocols(f"{name}: protocols", section, probes)
    if made_up:
        yield _check_made_up_key(f"{name}: forwarded keys", section, made_up)
    if not section.router and any(one.is_litellm for one in probes.by_protocol.values()):
        yield CheckResult(
            f"{name}: router",
            State.FAULT if section.forward_keys else State.WARNING,
            "it is LiteLLM, and its providers' errors would be taken for its own",
            "Set router = true on this connection.",
        )


def _check_shared_key(name: str, section: ConnectionSection, probes: _Probes) -> CheckResult:
    listing, responses = probes.listing, probes.of_possible_protocols(section)
    if refused := [protocol for protocol, one in responses.items() if one.refuses_key]:
        first = responses[refused[0]]
        advice = _advice_on_key(section, first)
        if len(refused) == len(responses):
            return CheckResult(name, State.FAULT, first.detail, advice)
        return CheckResult(
            name, State.WARNING, f"on {_listed(refused)} only: {first.detail}", advice
        )
    key = "does not refuse the shared key" if section.api_key_env else "asks for no key"
    if not listing.diagnosis:
        return CheckResult(name, State.OK, f"it answers, and {key}")
    # An error that the model list gets as well is not a complaint about the empty body.
    if any(probes.speaks(one) and not responses[one].same_as(listing) for one in responses):
        return CheckResult(name, State.OK, f"it answers and {key}, but does not list its models")
    if listing.cause is Cause.REQUEST:
        return CheckResult(
            name, State.FAULT, listing.detail, "Check its key, base_url and headers."
        )
    state = State.WARNING if listing.cause is Cause.RATE else State.FAULT
    return CheckResult(name, state, listing.detail, what_to_check(listing.diagnosis.reason))


def _advice_on_key(section: ConnectionSection, refusal: _ProbeResponse) -> str | None:
    assert refusal.diagnosis
    advice = what_to_check(refusal.diagnosis.reason)
    if refusal.cause is Cause.QUOTA:
        return advice
    if not section.api_key_env:
        return "Set api_key_env, unless every account has its own upstream key."
    return f'{advice} If the key is right, try another header for it than auth = "{section.auth}".'


def _check_protocols(name: str, section: ConnectionSection, probes: _Probes) -> CheckResult:
    spoken, absent, unknown = (
        [protocol for protocol in probes.by_protocol if probes.speaks(protocol) is verdict]
        for verdict in (True, False, None)
    )
    clauses = (
        ("speaks", spoken),
        ("does not speak", absent),
        ("does not say if it speaks", unknown),
    )
    found = "; ".join(f"it {words} {_listed(names)}" for words, names in clauses if names)
    if not set(absent) & set(section.protocols):
        return CheckResult(name, State.OK, found)
    usable = [protocol for protocol in section.protocols if protocol not in absent] or spoken
    state = State.FAULT if "protocols" in section.model_fields_set else State.WARNING
    return CheckResult(
        name, state, found, f"Set protocols = {json.dumps(usable)} on this connection."
    )


def _check_made_up_key(name: str, section: ConnectionSection, probes: _Probes) -> CheckResult:
    responses = list(probes.of_possible_protocols(section).values()) or [probes.listing]
    if not (others := [one for one in responses if one.cause is not Cause.CREDENTIAL]):
        return CheckResult(name, State.OK, "it refuses a made-up key")
    other = others[0]
    if other.cause in (None, Cause.REQUEST) and not other.same_as(probes.listing):
        return CheckResult(
            name,
            State.FAULT,
            "it does not refuse a made-up key, so anyone could call it and get an account",
            "Turn on its authentication, or remove forward_keys.",
        )
    return CheckResult(
        name,
        State.WARNING,
        f"a made-up key gets an error that is not about the key: {other.detail}",
        "Check that it can look keys up. Until then a wrong key is not reported as key_invalid.",
    )


def _listed(names: list[str]) -> str:
    return ", ".join(names)


async def _probe_all(
    session: aiohttp.ClientSession, upstream: Upstream, made_up_key: str | None
) -> _Probes:
    listing, _ = PROTOCOLS.find_route("GET", "/v1/models")
    assert listing
    routes = {
        name: next(route for route in PROTOCOLS[name].routes if route.operation)
        for name in OPTIONAL_PROTOCOLS
    }
    control = Route(routes[upstream.section.protocols[0]].protocol, "POST", "/v1/tellwhy-doctor")
    # One at a time, so that they do not run into a limit on concurrent requests.
    return _Probes(
        await _probe(session, upstream, listing, made_up_key),
        await _probe(session, upstream, control, made_up_key),
        {name: await _probe(session, upstream, one, made_up_key) for name, one in routes.items()},
    )


async def _probe(
    session: aiohttp.ClientSession, upstream: Upstream, route: Route, made_up_key: str | None
) -> _ProbeResponse:
    headers = []
    if route.protocol.client_header:
        headers.append((route.protocol.client_header, _ANTHROPIC_VERSION))
    if made_up_key and (auth := upstream.section.auth) != "bearer":
        headers.append((auth.encode(), made_up_key.encode()))
    elif made_up_key:
        headers.append((b"authorization", f"Bearer {made_up_key}".encode()))
    body = b"{}" if route.method == "POST" else None
    request = ClientRequest(route, route.path.removeprefix("/v1/"), headers=headers, body=body)
    sending = upstream.send(session, request, forwarded=bool(made_up_key))
    async with asyncio.timeout(_TIMEOUT_S), await sending as response:
        content = await read_up_to(response, _MAX_BODY_BYTES)
    is_litellm = any(header.lower().startswith("x-litellm-") for header in response.headers)
    is_litellm |= not response.ok and bool(_WORDS_OF_LITELLM.search(content))
    return _ProbeResponse(
        response.status, diagnose(response.status, content, response.headers), is_litellm
    )
