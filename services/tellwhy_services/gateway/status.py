"""`GET /v1/status`: whether a caller is being served, in words that name no connection."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tellwhy import Catalogue, Code, Failure
from tellwhy._internal import Evidence, Plan, failure_from_evidence
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.background import Outage
from tellwhy_services.gateway.callers import Identity, check_subscription
from tellwhy_services.gateway.candidates import Access
from tellwhy_services.gateway.proxy import Proxy, time_of_day
from tellwhy_services.gateway.relay import AdmittedRequest
from tellwhy_services.queries.status import StatusCache
from tellwhy_services.store import Store
from tellwhy_services.times import iso

_REFRESH_S = 2
_WORDS = ("message", "action", "url")
_WORDS_AND_CODE = ("code", *_WORDS)
# A subscription is not among these, because its present state is known.
_ONLY_A_CALL_SHOWS = (Code.ALLOWANCE_EXHAUSTED, Code.KEY_INVALID)


class Statuses:
    """Answers from memory, which `keep_fresh` fills."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._cache = StatusCache(store)
        self._clock = clock

    async def keep_fresh(self) -> None:
        """Until it is cancelled."""
        outage, thread = Outage("Reading incidents"), ThreadPoolExecutor(1, "incidents")
        try:
            while True:
                try:
                    await asyncio.get_running_loop().run_in_executor(thread, self._cache.refresh)
                    outage.ended()
                except Exception as error:
                    outage.began(error)
                await asyncio.sleep(_REFRESH_S)
        finally:
            thread.shutdown(wait=False)

    def incident_since(self, connection: str, model: str | None) -> float | None:
        incident = self._cache.incident_on(connection, model)
        return incident.started_at if incident else None

    async def of(
        self, admitted: AdmittedRequest, identity: Identity, proxy: Proxy
    ) -> dict[str, Any]:
        context = admitted.context
        access, blocked = Access(()), self._lasting_failure(identity, context.plan)
        try:
            access = proxy.access_of(identity)
            if identity.account:
                check_subscription(identity.account)
        except Failure as failure:
            blocked = failure
        touched = [
            (incident, models)
            for incident in self._cache.incidents
            if (models := [one for one in incident.models if _may_use(access, incident, one)])
        ]
        if identity.is_forwarded and (touched or not identity.account):
            listed = await _listed_upstream(admitted, identity, proxy)
            touched = [
                (incident, known)
                for incident, models in touched
                if (known := [one for one in models if _is_listed(one, listed)]) or not listed
            ]
        incidents = [self._shown(one, models, context.catalogue) for one, models in touched]
        return {
            "status": "blocked" if blocked else "degraded" if incidents else "ok",
            "incidents": incidents,
            "blocked": blocked and {name: getattr(blocked, name) for name in _WORDS_AND_CODE},
        }

    def _lasting_failure(self, identity: Identity, plan: Plan | None) -> Failure | None:
        """What the key last met, if that cannot pass by itself and is its owner's to mend."""
        met = identity.account and self._cache.blocked(identity.account.id, identity.key_id)
        if not (met and met.fault == "customer" and met.code in _ONLY_A_CALL_SHOWS):
            return None
        evidence = Evidence("service", code=met.code, cause=met.cause, reason=met.reason)
        return failure_from_evidence(evidence, plan)

    def _shown(self, incident: Incident, models: list[str], catalogue: Catalogue) -> dict[str, Any]:
        since = time_of_day(incident.started_at, self._clock())
        words = catalogue.word("known_incident", {"since": since})
        return {
            "id": incident.id,
            "kind": incident.kind,
            "models": list(filter(None, models)),
            "since": iso(incident.started_at),
            **{name: getattr(words, name) for name in _WORDS},
        }


async def _listed_upstream(
    admitted: AdmittedRequest, identity: Identity, proxy: Proxy
) -> list[str]:
    """Only its upstream knows which models a forwarded key may use, or that it is a key at all."""
    # Without this, LiteLLM lists only the models that it knows to match a glob.
    request = admitted.request._replace(query=b"return_wildcard_routes=true")
    try:
        listing = await proxy.models_for(replace(admitted, request=request), identity)
    except Failure:
        if not identity.account:
            raise
        return []
    return [model["id"] for model in listing["data"]]


def _is_listed(model: str, listed: list[str]) -> bool:
    return (
        not model or model in listed or any(fnmatchcase(model, one) for one in listed if "*" in one)
    )


def _may_use(access: Access, incident: Incident, model: str) -> bool:
    """Whether the caller's requests for this model can go to the incident's connection."""
    serving = [one for one in access.upstreams if not model or one.section.serves(model)]
    if access.own and access.own in serving:
        serving = [access.own]
    return any(one.name == incident.connection for one in serving)
