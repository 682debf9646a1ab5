"""Chooses a connection for an admitted request, calls it, and draws the consequences."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import aiohttp
from opentelemetry.trace import StatusCode

from tellwhy import Cause, Code, Diagnosis, Failure, emit
from tellwhy._internal import CapExhausted, RequestRecord, attributes
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.body import Order
from tellwhy_services.gateway.call import Call, start_span
from tellwhy_services.gateway.caller import Caller
from tellwhy_services.gateway.cooldown import Setback, standing_diagnosis
from tellwhy_services.gateway.health_board import HealthBoard
from tellwhy_services.gateway.refusal import bad_request, refusal
from tellwhy_services.gateway.upstream import Upstream
from tellwhy_services.gateway.verdict import Payer, failure_for
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, encryption
from tellwhy_services.store.accounts import Account, Status

_unseal = lru_cache(maxsize=1 << 17)(encryption.decrypt)


class Dispatcher:
    session: aiohttp.ClientSession

    def __init__(self, settings: Settings, store: Store, clock: Callable[[], float]) -> None:
        if not settings.connections:
            raise SetupError(
                "connections: the gateway has no upstream. Add a [[connections]] table with a "
                "name and a base_url."
            )
        self._upstreams = {section.name: Upstream(section) for section in settings.connections}
        self._rules = settings.diagnosis.as_rules()
        self._timeout_s = settings.gateway.timeout_s
        self.board = HealthBoard(store, list(self._upstreams.values()), clock)

    async def dispatch(
        self, account: Account, path: str, order: Order, caller: Caller, record: RequestRecord
    ) -> None:
        """Answer the caller, or raise the `Failure`."""
        candidates, own_key = self._candidates(account, order.model)
        # A list of models is served even on a spent key, so it neither heeds nor changes health.
        model = record.model
        upstream, block = candidates[0], None
        if model and not own_key:
            upstream, block = self.board.choose(candidates, model, record.id)
        record.connection, record.own_key = upstream.name, bool(own_key)
        if block:
            record.source, record.reason = "cooldown", block.reason
            raise failure_for(standing_diagnosis(block, self.board.clock()), Payer())
        span = start_span(upstream, path, record)
        end_probe = partial(self.board.end_probe, upstream, model or "", record.id)
        call = Call(
            self.session,
            upstream,
            own_key,
            path,
            order,
            caller,
            record,
            span,
            self._rules,
            self._timeout_s,
            on_first_data=end_probe,
        )
        started_at = self.board.clock()
        try:
            if diagnosis := await call.make():
                raise self._failed(call, diagnosis, account, candidates, started_at)
            if model:
                self.board.succeeded(upstream, model, started_at, record.own_key)
        except asyncio.CancelledError:
            span.set_attribute(attributes.CANCELLED, True)
            raise
        finally:
            end_probe()
            span.end()

    def _candidates(self, account: Account, model: str | None) -> tuple[list[Upstream], str | None]:
        """An account's own key has one connection. Another would get around the key's cap."""
        serving = [
            upstream
            for upstream in self._upstreams.values()
            if model is None or upstream.section.serves(model)
        ]
        if account.connection and account.sealed_upstream_key:
            if (own := self._upstreams.get(account.connection)) is None:
                detail = f'the account\'s key is for "{account.connection}", which the config lacks'
                raise _our_fault("unknown_connection", detail)
            if own in serving:
                try:
                    return [own], _unseal(account.sealed_upstream_key)
                except SetupError as error:
                    raise _our_fault("unreadable_upstream_key", str(error)) from None
        if not serving:
            raise bad_request("unknown_model", "no connection lists this model")
        return serving, None

    def _failed(
        self,
        call: Call,
        diagnosis: Diagnosis,
        account: Account,
        candidates: Sequence[Upstream],
        started_at: float,
    ) -> Failure:
        record, upstream = call.record, call.upstream
        record.source, record.reason = call.source, diagnosis.reason.value
        has_alternative = False
        if record.model:
            setback = Setback(
                diagnosis,
                call.source,
                started_at,
                record.upstream_status,
                record.transport_code,
                record.id,
                record.own_key,
            )
            self.board.failed(upstream, record.model, setback)
            has_alternative = self.board.has_alternative(upstream, candidates, record.model)
        trialing = account.status is Status.TRIALING
        payer = Payer(record.own_key, upstream.section.shared_balance, trialing, account.limit_usd)
        failure = failure_for(diagnosis, payer, has_alternative=has_alternative)
        if failure.code is Code.ALLOWANCE_EXHAUSTED:
            emit(CapExhausted(limit_usd=account.limit_usd, trialing=trialing))
        attributes.record_failure(call.span, failure)
        call.span.set_status(StatusCode.ERROR, diagnosis.reason.value)
        return failure


def _our_fault(reason: str, detail: str) -> Failure:
    return refusal("upstream_refused", detail, reason=reason, cause=Cause.CREDENTIAL)
