"""The spans of a successful request, stored in a few bytes of its own row.

Requests of one kind have almost the same spans. The first is stored whole, as a template. Each of
the others stores its span ids, its times, and the attributes that neither the template nor its own
record gives.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, insert, select

from tellwhy._internal import RequestRecord
from tellwhy_services.store.database import is_among
from tellwhy_services.store.records import RECORD_ROWS, record_of
from tellwhy_services.store.rows import OwnSpan, Row, span_row
from tellwhy_services.store.schema import requests, span_templates

# A template serves the requests that begin within this long of its first. Retention relies on it.
TEMPLATE_LIFE_S = 3600
_MAX_CACHED_TEMPLATES = 2000
# An attribute that equals one of these in a template is expected to in later requests too.
_RECORD_FIELDS = (
    *("id", "account_id", "key_id", "client_request_id", "upstream_request_id"),
    *("input_tokens", "output_tokens", "body_bytes"),
)
_record_values = attrgetter(*_RECORD_FIELDS)
_FACTS = (*_RECORD_FIELDS, "first_output_s")
_pack = msgspec.msgpack.Encoder(enc_hook=str).encode

PACKED_ROWS = RECORD_ROWS.add_columns(requests.c.packed_spans).where(
    requests.c.packed_spans.is_not(None)
)


class _Template(NamedTuple):
    """For each span: its attributes' values, and the (attribute, fact) positions that are equal."""

    seq: int
    used_until: float
    spans: list[tuple[list[Any], list[tuple[int, int]]]]


class SpanPacker:
    """Keeps the templates that it has stored. Call `forget` if their transaction fails."""

    def __init__(self) -> None:
        self._templates: dict[tuple[Any, ...], _Template] = {}
        self._made_at = time.monotonic()

    def forget(self) -> None:
        self._templates.clear()
        self._made_at = time.monotonic()

    def pack(self, db: Connection, record: RequestRecord, spans: Sequence[OwnSpan]) -> bytes | None:
        """None if the spans hold something that packing would lose."""
        trace_id = int(record.trace_id or "0", 16)
        if any(span.events or span.status_message or span.trace_id != trace_id for span in spans):
            return None
        facts = _facts(record)
        template = self._template_for(db, record, spans, facts)
        # Ids are numbered in the order in which they first appear, and stored once.
        ids = {None: 0, int(record.span_id or "0", 16): 1}
        start_us, parts = int(record.time * 1e6), []
        for span, (values, links) in zip(spans, template.spans, strict=True):
            expected = values.copy()
            for attribute, fact in links:
                expected[attribute] = facts[fact]
            part: list[Any] = [
                ids.setdefault(span.span_id, len(ids)),
                ids.setdefault(span.parent_id, len(ids)),
                span.start_ns // 1000 - start_us,
                (span.end_ns - span.start_ns) // 1000,
            ]
            if (actual := list(span.attributes.values())) != expected:
                for at, value in enumerate(actual):
                    if value != expected[at]:
                        part += at, value
            parts.append(part)
        return _pack((template.seq, list(ids)[2:], *parts))

    def _template_for(
        self, db: Connection, record: RequestRecord, spans: Sequence[OwnSpan], facts: Sequence[Any]
    ) -> _Template:
        key = (
            record.connection,
            *[(s.service, s.name, s.kind, s.status, *s.attributes) for s in spans],
        )
        is_stale = time.monotonic() - self._made_at > TEMPLATE_LIFE_S
        if is_stale or len(self._templates) > _MAX_CACHED_TEMPLATES:
            self.forget()
        template = self._templates.get(key)
        if template is None or not 0 < template.used_until - record.time < 2 * TEMPLATE_LIFE_S:
            template = self._templates[key] = _store_template(db, record, spans, facts)
        return template


def _store_template(
    db: Connection, record: RequestRecord, spans: Sequence[OwnSpan], facts: Sequence[Any]
) -> _Template:
    stored, kept = [], []
    for span in spans:
        names, values = list(span.attributes), list(span.attributes.values())
        links = [(at, facts.index(value)) for at, value in enumerate(values) if value in facts]
        links = [(at, fact) for at, fact in links if type(values[at]) is type(facts[fact])]
        kept.append((values, links))
        stored.append(
            {name: getattr(span, name) for name in ("service", "name", "kind", "status")}
            | {"attributes": span.attributes}
            | {"from_record": {names[at]: _FACTS[fact] for at, fact in links}}
        )
    used_until = record.time + TEMPLATE_LIFE_S
    adding = insert(span_templates).values(used_until=used_until, spans=stored)
    return _Template(db.scalars(adding.returning(span_templates.c.seq)).one(), used_until, kept)


def _facts(record: RequestRecord) -> tuple[Any, ...]:
    return *_record_values(record), record.calls[-1].first_output_s if record.calls else None


def read_packed_spans(
    db: Connection,
    request_ids: Collection[str] = (),
    trace_ids: Collection[str] = (),
    limit: int = 1000,
) -> list[Row]:
    """Those of up to `limit` requests with these ids, and as many in these traces.

    They have the form of rows of `spans`.
    """
    rows = {
        row.id: row
        for column, wanted in ((requests.c.id, request_ids), (requests.c.trace_id, trace_ids))
        if wanted
        for row in db.execute(PACKED_ROWS.where(is_among(db, column, wanted)).limit(limit))
    }
    return list(unpack_spans(db, rows.values()))


def unpack_spans(db: Connection, rows: Iterable[Any]) -> Iterator[Row]:
    """Of rows that have the columns of `PACKED_ROWS`."""
    templates: dict[int, list[dict[str, Any]] | None] = {}
    for row in rows:
        record = record_of(row)
        seq, other_ids, *parts = msgspec.msgpack.decode(row.packed_spans)
        if seq not in templates:
            templates[seq] = db.scalar(select(span_templates.c.spans).filter_by(seq=seq))
        facts = dict(zip(_FACTS, _facts(record), strict=True))
        ids = [None, int(record.span_id or "0", 16), *other_ids]
        # Retention may have removed the template since the row was read.
        for like, part in zip(templates[seq] or (), parts, strict=False):
            span_id, parent_id, offset_us, duration_us, *changes = part
            attributes = like["attributes"] | {
                name: facts.get(fact) for name, fact in like["from_record"].items()
            }
            names = list(attributes)
            attributes.update(zip([names[at] for at in changes[::2]], changes[1::2], strict=True))
            start_ns = (int(record.time * 1e6) + offset_us) * 1000
            yield span_row(
                OwnSpan(
                    int(record.trace_id or "0", 16),
                    ids[span_id],
                    ids[parent_id],
                    like["name"],
                    like["kind"],
                    start_ns,
                    start_ns + duration_us * 1000,
                    attributes,
                    like["status"],
                    service=like["service"],
                )
            )
