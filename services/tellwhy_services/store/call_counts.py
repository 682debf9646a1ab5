"""Counts of calls for each minute, and what the detectors have learnt from them.

Writers append batches. The alert job takes those of the minutes that have ended, and adds them to
one row for each minute and model.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import msgspec
from sqlalchemy import Connection, bindparam, delete, insert, select

from tellwhy_services.alerts.counts import Minute, Packed, new_minute
from tellwhy_services.alerts.detector import Detector
from tellwhy_services.store.database import Store, is_among
from tellwhy_services.store.schema import call_batches, call_counts, detectors, sequences
from tellwhy_services.store.writes import replace_rows

# One transaction takes this many batches, and the rest of their last minute.
_MAX_BATCHES = 200
_REPLAY_WINDOW_S = 600
_JUDGED = "judged_minute"
_APPEND = insert(call_batches)
_JUDGED_MINUTE = select(sequences.c.value).filter_by(name=_JUDGED)
_OLDEST = {
    imported: select(call_batches.c.minute)
    .where(call_batches.c.minute < bindparam("before"), call_batches.c.imported == imported)
    .order_by(call_batches.c.minute)
    .limit(_MAX_BATCHES)
    for imported in (False, True)
}

_encode = msgspec.json.Encoder().encode
_decode_batch = msgspec.json.Decoder(list[tuple[tuple[str, str], Packed]]).decode
_decode_counts = msgspec.json.Decoder(Packed).decode
_decode_detector = msgspec.json.Decoder(Detector).decode


def append_batches(db: Connection, minutes: Mapping[int, Minute], *, imported: bool) -> None:
    rows = [
        {
            "minute": minute,
            "imported": imported,
            "counts": _encode([(place, one.pack()) for place, one in counts.items()]).decode(),
        }
        for minute, counts in minutes.items()
    ]
    if rows:
        db.execute(_APPEND, rows)


def take_batches(db: Connection, before: int, *, imported: bool) -> dict[int, Minute]:
    """Removes and gives the oldest minutes, each whole. Empty once none is left."""
    if not (found := db.scalars(_OLDEST[imported], {"before": before}).all()):
        return {}
    due = (call_batches.c.minute <= found[-1]) & (call_batches.c.imported == imported)
    taking = delete(call_batches).where(due).returning(*call_batches.c["minute", "counts"])
    return _added_up(db.execute(taking))


def has_live_batches(db: Connection, before: int) -> bool:
    return db.scalar(_OLDEST[False], {"before": before}) is not None


def read_batches(db: Connection, since: int, until: int) -> defaultdict[int, Minute]:
    """What the alert job has not yet taken."""
    within = call_batches.c.minute.between(since, until - 1)
    return _added_up(db.execute(select(*call_batches.c["minute", "counts"]).where(within)))


def _added_up(batches: Iterable[tuple[int, str]]) -> defaultdict[int, Minute]:
    minutes: defaultdict[int, Minute] = defaultdict(new_minute)
    for minute, text in batches:
        counts = minutes[minute]
        for place, packed in _decode_batch(text):
            counts[place].add(packed)
    return minutes


def add_counts(db: Connection, minutes: Mapping[int, Minute]) -> None:
    """`minutes` are left as they are."""
    stored = select(*call_counts.c["minute", "connection", "model", "counts"])
    merged: defaultdict[int, Minute] = defaultdict(new_minute)
    for minute, connection, model, text in db.execute(
        stored.where(call_counts.c.minute.in_(minutes))
    ):
        if news := minutes[minute].get((connection, model)):
            merged[minute][connection, model].add(_decode_counts(text))
            merged[minute][connection, model].add(news.pack())
    now = time.time()
    rows = [
        {"minute": minute, "connection": connection, "model": model, "updated_at": now}
        | one.totals()._asdict()
        | {"counts": _encode(one.pack()).decode()}
        for minute, counts in minutes.items()
        for (connection, model), one in {**counts, **merged[minute]}.items()
    ]
    replace_rows(db, call_counts, rows)


def read_all_minutes(store: Store) -> Iterator[tuple[int, Minute]]:
    """Every minute that is stored or waits in a batch, in order, a few at a time."""
    since = 0
    while True:
        with store.read() as db:
            # One snapshot, so that a batch that the job takes meanwhile is seen exactly once.
            is_sqlite = db.dialect.name == "sqlite"
            db.exec_driver_sql(
                "BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            )
            starts = [
                db.scalar(select(column).where(column >= since).order_by(column).limit(1))
                for column in (call_counts.c.minute, call_batches.c.minute)
            ]
            if (first := min((one for one in starts if one is not None), default=None)) is None:
                return
            since = first + _REPLAY_WINDOW_S
            minutes = read_batches(db, first, since)
            stored = select(*call_counts.c["minute", "connection", "model", "counts"])
            for minute, connection, model, text in db.execute(
                stored.where(call_counts.c.minute.between(first, since - 1))
            ):
                minutes[minute][connection, model].add(_decode_counts(text))
        yield from sorted(minutes.items())


def read_judged_minute(db: Connection) -> int | None:
    """Live batches are judged once a minute, by whichever replica comes first."""
    minute: int | None = db.scalar(_JUDGED_MINUTE)
    return minute


def write_judged_minute(db: Connection, minute: int) -> None:
    replace_rows(db, sequences, [{"name": _JUDGED, "value": minute}])


def read_detectors(db: Connection, connections: Collection[str]) -> dict[str, Detector]:
    """One that has seen no call is new."""
    states = select(detectors.c.state).where(is_among(db, detectors.c.connection, connections))
    stored = {one.connection: one for one in map(_decode_detector, db.scalars(states))}
    return {name: stored.get(name) or Detector(name) for name in connections}


def write_detectors(db: Connection, changed: Iterable[Detector]) -> None:
    now = time.time()
    rows = [
        {"connection": one.connection, "updated_at": now, "state": _encode(one).decode()}
        for one in changed
    ]
    replace_rows(db, detectors, rows)
