"""Chooses a connection for an admitted request, calls it, and gathers the evidence of a failure."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from tellwhy import Cause, Code, Diagnosis, Failure, Reason, Scope, set_account
from tellwhy._internal import Completion, Evidence, GatewayReason, failure_from_evidence, judge
from tellwhy_services.alerts.counts import UNANSWERED_S
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway import candidates, models
from tellwhy_services.gateway.call import ProxyCall
from tellwhy_services.gateway.callers import Identity, StoredAccounts
from tellwhy_services.gateway.candidates import Access
from tellwhy_services.gateway.circuit_breaker import CircuitBreaker, Routing
from tellwhy_services.gateway.cooldown import FailedCall, standing_diagnosis
from tellwhy_services.gateway.history import History
from tellwhy_services.gateway.ownership import Ownership, store_unavailable
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.gateway.relay import AdmittedRequest
from tellwhy_services.gateway.upstream import Sessions, Upstream
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import forwarded_account_id
from tellwhy_services.store.responses import Owner

_LAST_WRITES_WITHIN_S = 1
_LIST_TIMEOUT_S = 10
_MAX_LIST_PAGES = 20
_NOT_ANSWERING = judge(Evidence("provider", reason=GatewayReason.NOT_ANSWERING))

# When the open incident on a connection and a model began, if there is one.
IncidentSince = Callable[[str, str | None], float | None]


class Proxy:
    """Serves inside `running()`. After a reload, it carries on what the `previous` one knows."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        accounts: StoredAccounts,
        clock: Callable[[], float],
        *,
        incident_since: IncidentSince = lambda connection, model: None,
        previous: "Proxy | None" = None,
    ) -> None:
        if not settings.connections:
            raise SetupError(
                "connections: the gateway has no upstream. Add a [[connections]] table with a "
                "name and a base_url."
            )
        self.clock = clock
        self.accounts = accounts
        self.quotes = settings.gateway.quote_request_errors
        self.incident_since = incident_since
        self.sessions = Sessions()
        self.ownership: Ownership = previous.ownership if previous else Ownership(store)
        self.breaker: CircuitBreaker = (
            previous.breaker if previous else CircuitBreaker(store, clock)
        )
        self.history: defaultdict[str, History] = defaultdict(History)
        self._upstreams = {section.name: Upstream(section) for section in settings.connections}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Owns the sockets and the background tasks. On exit it saves what is still unsaved."""
        await self.breaker.configure(list(self._upstreams.values()))
        async with self.sessions:
            upkeep = asyncio.gather(self.breaker.keep_in_sync(), self.ownership.keep_saving())
            try:
                yield
            finally:
                upkeep.cancel()
                await asyncio.gather(upkeep, return_exceptions=True)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LAST_WRITES_WITHIN_S):
                        await asyncio.gather(self.breaker.sync(), self.ownership.save())

    def access_of(self, identity: Identity) -> Access:
        return candidates.access_of(identity, self._upstreams)

    async def serve(self, admitted: AdmittedRequest, identity: Identity) -> None:
        """Answer the caller, or raise the `Failure`."""
        request, context = admitted.request, admitted.context
        access = self.access_of(identity)
        usable, references = candidates.for_request(access, request), request.references
        # The upstream that knows a forwarded key also knows what that key has stored.
        account = None if identity.is_forwarded else identity.account
        needs_maker, was_read = bool(references.encrypted) and len(usable.upstreams) > 1, True
        if account and (
            references.ids or references.bare_items or references.labels or needs_maker
        ):
            owners, was_read = await self.ownership.look_up(account.id, references)
            usable = candidates.for_follow_up(access, request, owners)
        admitted.own_key = usable.own_key
        context.own_key = bool(usable.own_key) or identity.is_forwarded
        try:
            await _Attempts(self, admitted, identity, usable.upstreams).run()
        except Failure as failure:
            if needs_maker and not was_read and failure.code is Code.BAD_REQUEST:
                # The connection was a guess, and another one may be able to decrypt the request.
                raise store_unavailable() from None
            raise

    async def models_for(
        self, admitted: AdmittedRequest, identity: Identity, wanted: str | None = None
    ) -> models.Page:
        """What this caller can use. It works on a spent key, so it changes no health."""
        access = self.access_of(identity)
        upstreams = sorted(access.upstreams, key=lambda upstream: upstream is not access.own)
        lists = await asyncio.gather(*(self._models_of(admitted, access, one) for one in upstreams))
        sections = [upstream.section for upstream in upstreams]
        found = [one for one in lists if not isinstance(one, Failure)]
        failures = [one for one in lists if isinstance(one, Failure)]
        pages = [[] if isinstance(one, Failure) else one for one in lists]
        listing = models.merge(list(zip(sections, pages, strict=True)))
        # A forwarded key that its upstream refuses must not learn even our config's names.
        if failures and (admitted.is_forwarded or not (found or listing["data"])):
            raise failures[0]
        if wanted is not None:
            if not (model := models.find(listing, wanted)):
                unknown = refusal(Reason.UNKNOWN_MODEL, "no connection lists this model")
                raise failures[0] if failures else unknown
            return model
        return listing

    async def _models_of(
        self, admitted: AdmittedRequest, access: Access, upstream: Upstream
    ) -> list[models.Page] | Failure:
        pages: list[models.Page] = []
        query: bytes | None = models.first_query(admitted.request.query)
        own_key = access.own_key if upstream is access.own else None
        timeout_s = min(admitted.timeout_s, _LIST_TIMEOUT_S)
        while query is not None and len(pages) < _MAX_LIST_PAGES:
            request = admitted.request._replace(route=models.LIST, path="models", query=query)
            asked = replace(admitted, request=request, own_key=own_key, timeout_s=timeout_s)
            call = ProxyCall(asked, upstream)
            if diagnosis := await call.make(self.sessions):
                failure = failure_from_evidence(call.evidence(diagnosis), admitted.context.plan)
                call.failed(diagnosis, failure.verdict)
                return failure
            call.served()
            pages.append(page := call.relay.unsent_document())
            query = models.next_query(query, page)
        return pages


class _Attempts:
    """One request's calls. It moves on to the next connection only if nothing was paid for."""

    def __init__(
        self,
        proxy: Proxy,
        admitted: AdmittedRequest,
        identity: Identity,
        upstreams: Sequence[Upstream],
    ) -> None:
        context = admitted.context
        self._proxy = proxy
        self._admitted = admitted
        self._identity = identity
        self._upstreams = upstreams
        self._noted: set[str] = set()
        route, model = admitted.request.route, context.model
        self._routing = Routing(context.id, context.account_id, route, model, context.own_key)

    async def run(self) -> None:
        proxy, routing, context = self._proxy, self._routing, self._admitted.context
        untried, failure = self._upstreams, None
        while untried:
            upstream, block = proxy.breaker.choose(untried, routing)
            if block:
                if not failure:
                    context.connection, context.source = upstream.name, "cooldown"
                    evidence = Evidence("provider", standing_diagnosis(block, proxy.clock()))
                    failure = self._failure(evidence, upstream)
                break
            call, started_at = ProxyCall(self._admitted, upstream, self), proxy.clock()
            try:
                diagnosis = await call.make(proxy.sessions)
            except asyncio.CancelledError:
                self._abandoned(call, started_at)
                raise
            finally:
                proxy.breaker.end_probe(upstream, routing)
                # A caller keeps the items of a stream that breaks off.
                self._note_state(upstream, call.completion)
            if not diagnosis:
                call.served()
                proxy.history[upstream.name].served(routing, proxy.clock())
                proxy.breaker.succeeded(upstream, routing, started_at)
                return await self._admitted.downstream.finish(call.relay.unsent)
            failure, goes_on = self._failed(call, diagnosis, started_at, untried)
            untried = [one for one in untried if one is not upstream] if goes_on else []
        try:
            raise failure or AssertionError("there is always a candidate")
        finally:
            # The traceback refers to this frame, which would keep the body until a collection.
            del failure

    async def on_answer(self, upstream: Upstream, completion: Completion) -> None:
        if self._routing.route.operation:
            self._accept_key()
        if self._note_state(upstream, completion):
            # A stream's first event gives the id away, and the caller may use it at once.
            await self._proxy.ownership.saved()

    def on_output(self, upstream: Upstream) -> None:
        self._proxy.history[upstream.name].served(self._routing, self._proxy.clock())
        self._proxy.breaker.answering(upstream, self._routing)

    def _note_state(self, upstream: Upstream, completion: Completion) -> bool:
        """Notes what the answer has made as the account's. False if there is nothing new."""
        account, references = self._identity.account, self._admitted.request.references
        # Even with no backup now, since a reload or another model may give the next turn one.
        made = [*completion.made_ids, *completion.encrypted]
        if references.stores and not completion.is_stateless:
            made += completion.stored_ids
        if not (made and account) or self._identity.is_forwarded:
            return False
        self._noted.update(references.ids)
        # An answer may repeat an id of the operator's, which must stay open to every account.
        new = [one for one in made if one not in self._noted and not upstream.section.shares(one)]
        if new:
            self._noted.update(new)
            owner = Owner(account.id, upstream.name, self._routing.own_key, self._proxy.clock())
            self._proxy.ownership.note(new, owner)
        return bool(new)

    def _accept_key(self) -> None:
        """The upstream has shown that it knows this forwarded key."""
        if not self._admitted.context.account_id:
            key_hash = self._identity.key_hash
            set_account(forwarded_account_id(key_hash), own_key=True)
            self._proxy.accounts.add_forwarded(key_hash)
            self._admitted.context.stored = True

    def _abandoned(self, call: ProxyCall, started_at: float) -> None:
        if call.relay.first_output_s is None and self._proxy.clock() - started_at >= UNANSWERED_S:
            detail = "a caller gave up waiting for its first output"
            failed = FailedCall(
                _NOT_ANSWERING, detail, "transport", started_at, request_id=self._routing.request_id
            )
            self._proxy.breaker.failed(call.upstream, self._routing, failed)

    def _failed(
        self, call: ProxyCall, diagnosis: Diagnosis, started_at: float, untried: Sequence[Upstream]
    ) -> tuple[Failure, bool]:
        """What the caller is told, and whether another connection is tried first."""
        breaker, routing, upstream = self._proxy.breaker, self._routing, call.upstream
        if diagnosis.cause is Cause.QUOTA or (diagnosis.relayed and upstream.section.router):
            self._accept_key()
        evidence = self._with_history(call.evidence(diagnosis), diagnosis, upstream)
        verdict = judge(evidence)
        failed = FailedCall(
            verdict,
            diagnosis.detail,
            call.relay.source,
            started_at,
            diagnosis.retry_after,
            call.status,
            diagnosis.transport_code,
            call.never_connected,
            routing.request_id,
        )
        breaker.failed(upstream, routing, failed)
        has_alternative = breaker.has_alternative(upstream, self._upstreams, routing)
        failure = self._failure(evidence._replace(has_alternative=has_alternative), upstream)
        if "{id}" in routing.route.path and (call.status, call.relay.source) == (200, "response"):
            # The stored response has failed, and will have failed however often it is read.
            failure.should_retry = False
        others = [one for one in untried if one is not upstream]
        if verdict.reason == Reason.UNKNOWN_MODEL and not call.relay.has_started:
            # No client retries this error, so a probe for a retired model must not end with it.
            lost = [breaker.has_lost_model(one, routing) for one in (upstream, *others)]
            goes_on = lost[0] and not all(lost)
        else:
            goes_on = bool(others) and call.never_connected and verdict.scope is not Scope.REQUEST
        call.failed(diagnosis, verdict, None if goes_on else failure)
        return failure, goes_on

    def _with_history(
        self, evidence: Evidence, diagnosis: Diagnosis, upstream: Upstream
    ) -> Evidence:
        routing, history = self._routing, self._proxy.history[upstream.name]
        account_id, names = self._admitted.context.account_id, self._admitted.request.references.ids
        works = evidence.route_works or history.route_works(routing, self._proxy.clock())
        # An error about something that only this request names is not the one that others met.
        if account_id and routing.route.operation and not (names or diagnosis.details):
            evidence = history.compared(evidence, diagnosis, account_id, routing.model)
        return evidence._replace(route_works=works)

    def _failure(self, evidence: Evidence, upstream: Upstream) -> Failure:
        began = self._proxy.incident_since(upstream.name, self._routing.model)
        return failure_from_evidence(
            evidence,
            self._admitted.context.plan,
            quote=self._proxy.quotes,
            since=began and time_of_day(began, self._proxy.clock()),
        )


def time_of_day(moment: float, now: float) -> str:
    is_today = time.gmtime(moment)[:3] == time.gmtime(now)[:3]
    return time.strftime("%H:%M UTC" if is_today else "%Y-%m-%d %H:%M UTC", time.gmtime(moment))
