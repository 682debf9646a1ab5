"""A made-up day for the inspector. Only the traffic is made up: the real rules judge it."""

import random
import secrets
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tellwhy import Code, Failure, diagnose
from tellwhy._internal import (
    Call,
    CapExhausted,
    Evidence,
    GatewayReason,
    Plan,
    RequestRecord,
    failure_from_evidence,
)
from tellwhy._internal import attributes as names
from tellwhy.testing import Reply
from tellwhy_services.alerts.watch import check
from tellwhy_services.demo.stage import CONNECTION, MODEL
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Accounts, Status
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.rows import OwnSpan
from tellwhy_services.times import iso

LARGE_MODEL = f"{MODEL}-large"
_HOUR_S = 3600
# In minutes before the demo starts. The large model stays overloaded for as long as it runs.
_SLOW_FROM, _SLOW_UNTIL = 190, 165
_OVERLOADED_FROM, _WORSE_FROM = 42, 24
_BUSY_FROM = 240
_LIMIT_USD = 30


@dataclass
class _Customer:
    """Its troubles began so many minutes before the demo starts."""

    name: str
    weight: float
    capped: float | None = None
    unpaid: float | None = None
    # It stops calling once the incident has failed it.
    gives_up: bool = False
    id: str = ""
    key_id: str | None = None


def _customers() -> list[_Customer]:
    return [
        _Customer("Harbour Analytics", 9),
        _Customer("Quill Editor", 8),
        _Customer("Fern Helpdesk", 6),
        _Customer("Juniper Health", 5),
        _Customer("Copperleaf Studio", 4),
        _Customer("Northwind Travel", 4),
        _Customer("Øresund Logistics", 3),
        _Customer("Maple Recruiting", 3),
        _Customer("Saltmarsh Games", 2),
        _Customer("Birch & Bloom", 2, gives_up=True),
        _Customer("Lantern Translations", 1.5, gives_up=True),
        _Customer("Tidewater Legal", 0.6, capped=430),
        _Customer("Larkspur Search", 0.8, capped=200),
        _Customer("Pebble Notes", 0.5, unpaid=320),
    ]


class Day:
    """Needs TELLWHY_SECRET_KEY, because some of its accounts have upstream keys."""

    def __init__(self, settings: Settings, store: Store, now: float, hours: float = 24) -> None:
        self._settings, self._store, self._now = settings, store, now
        self._recorder = Recorder(store)
        self._catalogue = settings.wording()
        self._random = random.Random(0)
        self._at = now - hours * _HOUR_S
        self._customers = _customers()
        accounts = Accounts(store, settings)
        for customer in self._customers:
            status = Status.PAST_DUE if customer.unpaid else Status.ACTIVE
            account, _ = accounts.add(name=customer.name, status=status)
            customer.id, customer.key_id = account.id, account.keys[0].id
            if customer.capped:
                own_key = secrets.token_hex(16)
                accounts.change(
                    account.id, connection=CONNECTION, upstream_key=own_key, limit_usd=_LIMIT_USD
                )

    def fill(self) -> None:
        """Runs the alert job over the past: each minute where an incident begins or ends."""
        moment = self._at // 60 * 60 + 30
        while moment < self._now:
            self.add_requests(until=moment)
            check(self._settings, self._store, moment)
            ago = self._minutes_ago(moment)
            turns = (_SLOW_FROM, _SLOW_UNTIL, _OVERLOADED_FROM, _WORSE_FROM)
            is_turning = any(-10 < ago - turn < 10 for turn in turns)
            moment += 60 if is_turning else 600 if ago < _BUSY_FROM + 60 else _HOUR_S
        self.add_requests(until=self._now)
        check(self._settings, self._store, self._now)

    def add_requests(self, until: float) -> None:
        while self._at < until:
            weights = [one.weight for one in self._customers]
            (customer,) = self._random.choices(self._customers, weights)
            record = self._request(customer)
            for span in _spans(record):
                self._recorder.add_span(span)
            self._recorder.add_request(record)
            if record.code == Code.ALLOWANCE_EXHAUSTED:
                event = CapExhausted(limit_usd=_LIMIT_USD, trialing=False)
                wire = event.to_wire(account_id=customer.id, request_id=record.id)
                self._recorder.add_event(wire | {"time": iso(record.time)})
            ago = self._minutes_ago(self._at)
            per_minute = 3 + 27 * min(_BUSY_FROM / max(ago, 1), 1) ** 3
            self._at += self._random.expovariate(per_minute / 60)
        self._recorder.write_waiting()

    def _minutes_ago(self, moment: float) -> float:
        return (self._now - moment) / 60

    def _request(self, customer: _Customer) -> RequestRecord:
        request_id, ago = str(uuid.uuid4()), self._minutes_ago(self._at)
        model = self._random.choice([MODEL, LARGE_MODEL, LARGE_MODEL])
        failure: Failure | None
        if customer.unpaid and ago < customer.unpaid:
            unpaid = Evidence("admission", reason=GatewayReason.SUBSCRIPTION_PAST_DUE)
            call, failure = None, self._worded(unpaid)
        else:
            call, failure = self._call(customer, model, ago)
        fields: dict[str, Any] = {"duration_s": 0.002, "source": "gateway", "status": 200}
        if call:
            repeated = ("duration_s", "connection", "own_key", "source")
            fields |= {name: getattr(call, name) for name in repeated}
            fields |= {"input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
            fields |= {"upstream_status": call.status, "calls": (call,)}
        if failure and failure.verdict:
            failure.request_id = request_id
            fields |= RequestRecord.verdict_fields(failure.verdict)
            fields |= {"status": failure.status, "sentence": failure.sentence}
            fields["detail"] = failure.detail
        return RequestRecord(
            request_id,
            call.time if call else self._at,
            trace_id=secrets.token_hex(16),
            span_id=f"{1:016x}",
            route="/v1/chat/completions",
            operation="chat",
            account_id=customer.id,
            key_id=customer.key_id,
            model=model,
            stream=True,
            **fields,
        )

    def _call(self, customer: _Customer, model: str, ago: float) -> tuple[Call, Failure | None]:
        rng, failure = self._random, None
        if reply := self._error(customer, model, ago):
            diagnosis = diagnose(reply.status or 0, str(reply.body), reply.headers)
            key: Literal["own", "shared"] = "own" if customer.capped else "shared"
            failure = self._worded(Evidence("provider", diagnosis, reply.status, key))
            took_s = rng.uniform(0.08, 0.3)
            ended: dict[str, Any] = {"outcome": "failed", "status": reply.status}
            ended |= {"source": "response", "verdict": failure.verdict, "detail": failure.detail}
        else:
            first_s = rng.lognormvariate(0, 0.3) * (0.9 if model == LARGE_MODEL else 0.4)
            if model == MODEL and _SLOW_UNTIL < ago < _SLOW_FROM:
                first_s *= 25
            took_s = first_s + rng.lognormvariate(0.5, 0.5)
            ended = {"status": 200, "first_output_s": first_s}
            ended["input_tokens"] = rng.randint(40, 2900)
            ended["output_tokens"] = rng.randint(9, 900)
        ended |= {"connection": CONNECTION, "model": model, "operation": "chat", "stream": True}
        return Call(self._at - took_s, took_s, own_key=bool(customer.capped), **ended), failure

    def _error(self, customer: _Customer, model: str, ago: float) -> Reply | None:
        rng, draw = self._random, self._random.random()
        if customer.capped and ago < customer.capped:
            return Reply.capped_key()
        share = 0.45 if ago < _WORSE_FROM else 0.25 if ago < _OVERLOADED_FROM else 0
        if model == LARGE_MODEL and draw < share:
            if customer.gives_up:
                customer.weight = 0
            if draw < share / 5:
                return Reply.error(500, f"Internal error on shard {rng.randint(10, 99)}.")
            return Reply.overloaded()
        if draw > 0.996:
            return Reply.throttled(rng.randint(2, 20))
        if draw > 0.99:
            return Reply.context_too_long()
        if draw > 0.988:
            return Reply.error(400, f"Lane {rng.randint(10, 99)} did not pick up this job.")
        return None

    def _worded(self, evidence: Evidence) -> Failure:
        return failure_from_evidence(evidence, Plan(False, _LIMIT_USD), catalogue=self._catalogue)


def _spans(record: RequestRecord) -> Iterator[OwnSpan]:
    known = {
        names.REQUEST_ID: record.id,
        names.ACCOUNT_ID: record.account_id,
        names.CONNECTION: record.connection,
        names.ERROR_CODE: record.code,
        names.ERROR_DETAIL: record.detail,
    }
    parts = [("server", f"POST {record.route}", record.status)]
    if record.calls:
        parts.append(("client", f"chat {record.model}", record.upstream_status))
    start_ns, end_ns = (int(at * 1e9) for at in (record.time, record.time + record.duration_s))
    for depth, (kind, name, status) in enumerate(parts):
        attributes = known | {"http.response.status_code": status}
        yield OwnSpan(
            int(record.trace_id or "0", 16),
            depth + 1,
            depth or None,
            name,
            kind,
            start_ns,
            end_ns,
            {key: value for key, value in attributes.items() if value},
            "error" if record.code and (depth or record.status == 503) else "unset",
        )
