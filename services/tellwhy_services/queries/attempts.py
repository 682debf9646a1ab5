"""The other attempts of the same call. To the gateway, each is a request of its own.

A retry has the account, route, model and size of a request that could be retried, begins soon after
it, and has the next retry count from the SDK. A shared trace or caller's id then proves it. Where
it could follow either of two requests, as when two calls retry side by side, it joins neither.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection, Double, Executable, bindparam, func, select, true, union_all

from tellwhy import Failure
from tellwhy_services.queries.requests import RECORDS, Record
from tellwhy_services.store.schema import requests

_ALIKE = ("route", "model", "body_bytes")
_MAX_PAUSE_S = Failure.MAX_WAIT_S + 10
_MAX_CALL_S = 3600
_MAX_READ_EACH_WAY = 1000
_MAX_ALIKE_EACH_WAY = 50
# A record ends just after its answer is sent, so an immediate retry may overlap it.
_OVERLAP_S = 0.05


class AttemptGroup(NamedTuple):
    """`attempts` are in order, and the request that was asked about is among them."""

    attempts: list[Record]
    proven: bool


def attempts_of(db: Connection, record: Record) -> AttemptGroup:
    if record.attempt == 0 and not _can_be_retried(record):
        return AttemptGroup([record], proven=True)
    if record.attempt is None:
        # Different calls share a trace, and can share a correlation id too.
        groups = {"client_request_id": False}
    else:
        groups = {"trace_id": True, "client_request_id": True, "account_id": False}
    for name, proves in groups.items():
        if getattr(record, name):
            chain = _chain(record, _alike(db, record, name))
            if len(chain) > 1:
                return AttemptGroup(chain, proves)
    return AttemptGroup([record], proven=True)


@cache
def _neighbours(shared: str) -> Executable:
    """Built once, because building it takes longer than running it."""
    columns, time = requests.c, bindparam("time", type_=Double)
    # A request that is refused before its body is read has neither model nor size.
    alike = [func.coalesce(columns[name] == bindparam(name), true()) for name in _ALIKE]
    sides = []
    for near, order in (
        (columns.time.between(time - _MAX_CALL_S, time), columns.time.desc()),
        (columns.time.between(time, time + _MAX_CALL_S), columns.time),
    ):
        nearest = select(columns.seq).where(columns[shared] == bindparam("shared"), near)
        among = columns.seq.in_(nearest.order_by(order).limit(_MAX_READ_EACH_WAY))
        side = RECORDS.where(among, *alike).order_by(order).limit(_MAX_ALIKE_EACH_WAY)
        sides.append(side.subquery().select())
    return union_all(*sides)


def _alike(db: Connection, record: Record, shared: str) -> list[Record]:
    """The requests near `record` that could be of its call, itself included, in order."""
    values = {name: getattr(record, name) for name in ("time", *_ALIKE)}
    found = [record, *db.execute(_neighbours(shared), values | {"shared": getattr(record, shared)})]
    caller = record.account_id, record.service
    same_caller = {one.seq: one for one in found if (one.account_id, one.service) == caller}
    return sorted(same_caller.values(), key=lambda one: (one.time, one.seq))


def _chain(record: Record, ordered: Sequence[Record]) -> list[Record]:
    awaiting_retry: list[list[Record]] = []
    own = []
    for request in ordered:
        fitting = [chain for chain in awaiting_retry if _follows(request, chain[-1])]
        if len(fitting) == 1:
            awaiting_retry.remove(chain := fitting[0])
            chain.append(request)
        else:
            chain = [request]
        if _can_be_retried(request):
            awaiting_retry.append(chain)
        if request.seq == record.seq:
            own = chain
    return own


def _follows(request: Record, earlier: Record) -> bool:
    pause = request.time - (earlier.time + earlier.duration_s)
    number = None if earlier.attempt is None else earlier.attempt + 1
    return bool(request.attempt == number and -_OVERLAP_S <= pause <= _MAX_PAUSE_S)


def _can_be_retried(record: Record) -> bool:
    return bool(record.should_retry or record.cancelled)
