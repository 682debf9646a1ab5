"""Chooses a connection for an admitted request, calls it, and draws the consequences."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from tellwhy import Cause, Diagnosis, Failure, Reason, Scope, set_account
from tellwhy._internal import (
    Completion,
    GatewayReason,
    Key,
    Plan,
    UpstreamCall,
    failure_for,
    lacks_route,
    refusal,
)
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway import models
from tellwhy_services.gateway.call import AdmittedRequest, OnAnswer, ProxyCall
from tellwhy_services.gateway.callers import Identity, StoredAccounts
from tellwhy_services.gateway.circuit_breaker import CircuitBreaker, Routing
from tellwhy_services.gateway.cooldown import FailedCall, standing_diagnosis
from tellwhy_services.gateway.ownership import Ownership
from tellwhy_services.gateway.upstream import Sessions, Upstream
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, encryption
from tellwhy_services.store.accounts import forwarded_account_id
from tellwhy_services.store.responses import Owner

_LAST_WRITES_WITHIN_S = 1
_LIST_TIMEOUT_S = 10
_MAX_LIST_PAGES = 20
_decrypt = lru_cache(maxsize=1 << 17)(encryption.decrypt)


class Proxy:
    def __init__(
        self, settings: Settings, store: Store, accounts: StoredAccounts, clock: Callable[[], float]
    ) -> None:
        if not settings.connections:
            raise SetupError(
                "connections: the gateway has no upstream. Add a [[connections]] table with a "
                "name and a base_url."
            )
        self._upstreams = {section.name: Upstream(section) for section in settings.connections}
        self._accounts = accounts
        self._quote = settings.gateway.quote_request_errors
        self.sessions = Sessions()
        self.ownership = Ownership(store)
        self.breaker = CircuitBreaker(store, list(self._upstreams.values()), clock)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Owns the sockets and the background tasks. On exit it saves what is still unsaved."""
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

    async def serve(self, admitted: AdmittedRequest, identity: Identity) -> None:
        """Answer the caller, or raise the `Failure`."""
        references, holder = admitted.request.references, None
        # The upstream that knows a forwarded key also knows what that key has stored.
        if (
            (references.responses or references.items)
            and identity.account
            and not admitted.is_forwarded
        ):
            holder = await self.ownership.check(identity.account.id, references)
        candidates, admitted.own_key = self._candidates(admitted, identity, holder)
        context, payload = admitted.context, admitted.context.payload
        context.own_key = bool(admitted.own_key) or admitted.is_forwarded
        model = payload.model if payload else None
        routing = Routing(
            context.id, context.account_id, admitted.request.route, model, context.own_key
        )
        untried, session, failure = list(candidates), self.sessions.pooled, None
        while untried:
            upstream, block = self.breaker.choose(untried, routing)
            if block and not failure:
                context.calls.append(UpstreamCall(upstream.name, "cooldown"))
                raise failure_for(standing_diagnosis(block, self.breaker.clock()), "shared", Plan())
            if block:
                break
            started_at = self.breaker.clock()
            on_answer = self._on_answer(admitted, identity, upstream, routing)
            on_output = partial(self.breaker.answering, upstream, routing)
            call = ProxyCall(admitted, upstream, on_answer, on_output)
            try:
                diagnosis = await call.make(session)
            except BaseException as error:
                is_cancelled = isinstance(error, asyncio.CancelledError)
                call.end(error if isinstance(error, Failure) else None, cancelled=is_cancelled)
                if is_cancelled and not call.has_answer and routing.route.operation:
                    self.breaker.abandoned(upstream, routing, started_at)
                raise
            finally:
                self.breaker.end_probe(upstream, routing)
            if not diagnosis:
                call.end()
                self.breaker.succeeded(upstream, routing, started_at)
                return await admitted.downstream.finish(call.unsent)
            if call.met_dead_socket and session is self.sessions.pooled:
                call.end(diagnosis)
                session = self.sessions.fresh
                continue
            untried = [one for one in untried if one is not upstream and call.was_refused]
            failed = FailedCall(
                diagnosis,
                diagnosis.reason,
                call.source,
                started_at,
                call.status,
                call.transport_code,
                context.id,
            )
            failure = self._fail(
                admitted, identity, call, upstream, candidates, routing, failed, untried
            )
        try:
            raise failure or AssertionError("there is always a candidate")
        finally:
            # The traceback refers to this frame, which would keep the body until a collection.
            del failure

    async def list_models(
        self, admitted: AdmittedRequest, identity: Identity, wanted: str | None
    ) -> None:
        """What this caller can use. It works on a spent key, so it changes no health."""
        own, own_key = (None, None) if admitted.is_forwarded else self._own_connection(identity)
        upstreams = sorted(self._open_to(admitted, own), key=lambda upstream: upstream is not own)
        asked = replace(admitted, timeout_s=min(admitted.timeout_s, _LIST_TIMEOUT_S))
        lists = await asyncio.gather(
            *(
                self._models_of(replace(asked, own_key=own_key if one is own else None), one)
                for one in upstreams
            )
        )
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
            listing = model
        last = await admitted.downstream.begin_plain(200, models.HEADERS, models.encode(listing))
        await admitted.downstream.finish(last)

    async def _models_of(
        self, admitted: AdmittedRequest, upstream: Upstream
    ) -> list[models.Page] | Failure:
        pages: list[models.Page] = []
        query: bytes | None = models.first_query(admitted.request.query)
        session = self.sessions.pooled
        while query is not None and len(pages) < _MAX_LIST_PAGES:
            request = admitted.request._replace(route=models.LIST, path="models", query=query)
            call = ProxyCall(replace(admitted, request=request), upstream)
            try:
                diagnosis = await call.make(session)
            except BaseException:
                call.end(cancelled=True)
                raise
            call.end(diagnosis)
            if diagnosis:
                diagnosis, key = _whose_key(admitted, upstream, diagnosis)
                reason = GatewayReason.WRONG_PATH if lacks_route(diagnosis, call.status) else None
                return failure_for(diagnosis, key, admitted.context.plan or Plan(), reason=reason)
            pages.append(page := models.read_page(call.unsent))
            query = models.next_query(query, page)
        return pages

    def _on_answer(
        self, admitted: AdmittedRequest, identity: Identity, upstream: Upstream, routing: Routing
    ) -> OnAnswer:
        async def on_answer(completion: Completion) -> None:
            if routing.route.operation:
                self._accept(admitted, identity)
            references = admitted.request.references
            new_ids = [one for one in completion.stored_ids if one not in references.responses]
            if references.stores and new_ids and identity.account and not admitted.is_forwarded:
                owner = Owner(
                    identity.account.id, upstream.name, routing.own_key, self.breaker.clock()
                )
                self.ownership.note(new_ids, owner)
                # A stream's first event gives the id away, and the caller may use it at once.
                await self.ownership.saved()

        return on_answer

    def _accept(self, admitted: AdmittedRequest, identity: Identity) -> None:
        """The upstream has shown that it knows this key."""
        if not admitted.context.account_id:
            set_account(forwarded_account_id(identity.key_hash), own_key=True)
            self._accounts.add_forwarded(identity.key_hash)
            admitted.context.stored = True

    def _fail(
        self,
        admitted: AdmittedRequest,
        identity: Identity,
        call: ProxyCall,
        upstream: Upstream,
        candidates: Sequence[Upstream],
        routing: Routing,
        failed: FailedCall,
        untried: Sequence[Upstream],
    ) -> Failure:
        if call.transport_code in ("EMFILE", "ENFILE"):
            failure = refusal(GatewayReason.OVER_CAPACITY, failed.diagnosis.detail)
            call.end(failure)
            return failure
        diagnosis, key = _whose_key(admitted, upstream, failed.diagnosis)
        if diagnosis.cause is Cause.QUOTA or (diagnosis.relayed and upstream.section.router):
            self._accept(admitted, identity)
        if "{id}" in routing.route.path and call.status == 404:
            failed = replace(failed, reason=GatewayReason.UNKNOWN_RESPONSE)
        failed, held_against = self.breaker.failed(
            upstream,
            routing,
            replace(failed, diagnosis=diagnosis),
            on_operators_key=key == "shared",
        )
        failure = failure_for(
            failed.diagnosis,
            key,
            admitted.context.plan or Plan(),
            reason=failed.reason if isinstance(failed.reason, GatewayReason) else None,
            has_alternative=self.breaker.has_alternative(upstream, candidates, routing),
            quote=self._quote,
        )
        if "{id}" in routing.route.path and (call.status, call.source) == (200, "response"):
            # The stored response has failed, and will have failed however often it is read.
            failure.should_retry = False
        call.end(diagnosis if untried else failure, held_against)
        return failure

    def _candidates(
        self, admitted: AdmittedRequest, identity: Identity, holder: Owner | None
    ) -> tuple[list[Upstream], str | None]:
        """The connections that may take the request, and the account's own key if that pays."""
        model, protocol = admitted.request.model, admitted.request.route.protocol
        own, own_key = (None, None) if admitted.is_forwarded else self._own_connection(identity)
        serving = [
            one
            for one in self._open_to(admitted, own)
            if model is None or one.section.serves(model)
        ]
        # Another connection would get around the own key's cap.
        if own in serving and (model or not holder or holder.own_key):
            serving = [one for one in serving if one is own]
        else:
            own_key = None
        if not serving:
            raise refusal(Reason.UNKNOWN_MODEL, "no connection lists this model")
        if not (speaking := [one for one in serving if one.section.speaks(protocol)]):
            detail = f"no connection that lists this model speaks {protocol.name}"
            raise refusal(Reason.UNKNOWN_MODEL, detail)
        if holder and not (speaking := [one for one in speaking if one.name == holder.connection]):
            detail = f'the response is kept at "{holder.connection}", which cannot serve this'
            raise refusal(Reason.UNKNOWN_MODEL if model else GatewayReason.UNKNOWN_RESPONSE, detail)
        return speaking, own_key

    def _open_to(self, admitted: AdmittedRequest, own: Upstream | None) -> list[Upstream]:
        """A forwarded key goes to its one connection, and never buys the use of a shared key."""
        if admitted.is_forwarded:
            return [one for one in self._upstreams.values() if one.section.forward_keys]
        return [one for one in self._upstreams.values() if one.has_shared_key or one is own]

    def _own_connection(self, identity: Identity) -> tuple[Upstream | None, str | None]:
        account = identity.account
        if not (account and account.connection and account.sealed_upstream_key):
            return None, None
        if (own := self._upstreams.get(account.connection)) is None:
            detail = f'the account\'s key is for "{account.connection}", which the config lacks'
            raise refusal(GatewayReason.UNKNOWN_CONNECTION, detail)
        try:
            return own, _decrypt(account.sealed_upstream_key)
        except SetupError as error:
            raise refusal(GatewayReason.UNREADABLE_UPSTREAM_KEY, str(error)) from None


def _whose_key(
    admitted: AdmittedRequest, upstream: Upstream, diagnosis: Diagnosis
) -> tuple[Diagnosis, Key]:
    """Whose key the error is about, which need not be the key that we sent."""
    section = upstream.section
    if section.router and diagnosis.relayed:
        scope = Scope.REQUEST if diagnosis.scope is Scope.REQUEST else Scope.MODEL
        reason = Reason.UNKNOWN_MODEL if diagnosis.reason is Reason.UNKNOWN_ROUTE else None
        return replace(diagnosis, scope=scope, reason=reason or diagnosis.reason), "shared"
    of_balance = diagnosis.scope is Scope.BALANCE or diagnosis.reason is Reason.NO_BALANCE
    if (section.shared_balance and of_balance) or not (admitted.own_key or admitted.is_forwarded):
        return diagnosis, "shared"
    return diagnosis, "forwarded" if admitted.is_forwarded else "own"
