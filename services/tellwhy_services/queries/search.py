"""From pasted text to the requests that it could mean."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, and_, func, or_, select

from tellwhy._internal import printable
from tellwhy_services.errors import InputError
from tellwhy_services.queries.requests import RECORDS, summary_of, summary_of_story
from tellwhy_services.queries.story import story_of_request, story_of_trace
from tellwhy_services.queries.views import Matches, Moment, RequestSummary, Story
from tellwhy_services.store import Store
from tellwhy_services.store.schema import logs, requests, spans

MAX_PASTE_LENGTH = 20_000
_MAX_TERMS = 40
_MIN_PART = 4

_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
# Editors turn hyphens into dashes, and mail and chat programs add marks that cannot be seen.
_AS_TYPED = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
)
_HYPHEN = r"\s{0,8}-[\s>]{0,8}"
_UUID = re.compile(rf"[0-9a-f]{{8}}(?:{_HYPHEN}[0-9a-f]{{4}}){{3}}{_HYPHEN}[0-9a-f]{{12}}", re.I)
_TRACE_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])", re.I)
_ID = r"[A-Za-z0-9][\w.:/+=-]{0,199}"
_LABELLED = re.compile(
    r"(?:\(req\s{1,8}|(?:(?<![\w-])|\bx-)request[ _-]?id"
    rf"[\\\"']{{0,2}}\s?[:=][\s\\\"']{{0,8}})({_ID})",
    re.I | re.ASCII,
)
_WORD = re.compile(r"[A-Za-z0-9][\w.-]{5,199}", re.ASCII)


@dataclass(frozen=True, slots=True)
class SearchTerms:
    """`named` are given as request ids. `whole` is all of the text, on one line."""

    whole: str
    named: list[str]
    uuids: list[str]
    trace_ids: list[str]
    words: list[str]

    @property
    def beginnings(self) -> list[str]:
        """What may be the first part of an id."""
        cut_short = [word for word in self.words if re.match(r"[0-9a-fA-F]{8}", word)]
        parts = [self.whole] if " " not in self.whole else self.named or cut_short
        return [part for part in parts if len(part) >= _MIN_PART]


def parse_search(pasted: str) -> SearchTerms:
    if len(pasted) > MAX_PASTE_LENGTH:
        raise InputError(
            f"That is over {MAX_PASTE_LENGTH:,} characters. Give the line that holds the id."
        )
    text = unicodedata.normalize("NFKC", _TERMINAL_STYLE.sub("", pasted)).translate(_AS_TYPED)
    text = printable(" ".join(text.split()))
    if not (whole := text.strip("\"'`“”‘’«»<>()[]*.,;:#… ")):  # noqa: RUF001
        raise InputError("Give a request id or a part of one, a trace id, or a pasted sentence.")
    trace_ids = _distinct(found.lower() for found in _TRACE_ID.findall(text))
    uuids = [re.sub(r"[\s>]", "", found).lower() for found in _UUID.findall(text)]
    words = (word.rstrip(".-") for word in _WORD.findall(text))
    return SearchTerms(
        whole=whole,
        named=_distinct(found.rstrip(".:") for found in _LABELLED.findall(text)),
        uuids=_distinct([*uuids, *map(_with_hyphens, trace_ids)]),
        trace_ids=trace_ids,
        words=_distinct(word for word in words if re.search(r"[0-9_]", word)),
    )


def _with_hyphens(digits: str) -> str:
    return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))[:_MAX_TERMS]


MAX_MATCHES = 20
# No index helps to find the middle of an id, or a sentence, so only the latest records are read.
_RECENT = 50_000
_MIN_MIDDLE = 6
_MIN_SENTENCE = 20


def explain(store: Store, pasted: str) -> Story | Matches:
    """The story if exactly one request matches. Empty or endless text raises `InputError`."""
    terms = parse_search(pasted)
    with store.read() as db:
        found = next(filter(None, _request_ids(db, terms)), [])
        if len(found) == 1 and (story := story_of_request(db, found[0])):
            return story
        if not found and (trace_id := _lone_trace(db, terms)):
            return story_of_trace(db, trace_id)
        return Matches(
            matches=_summaries(db, found[:MAX_MATCHES]),
            more=len(found) > MAX_MATCHES,
            oldest=oldest(db),
        )


def oldest(db: Connection) -> Moment | None:
    """How far back the store reaches."""
    queries = [select(func.min(table.c.time)) for table in (requests, spans)]
    # The server's own start-up lines belong to no request.
    queries.append(select(logs.c.time).where(~logs.c.own).order_by(logs.c.time).limit(1))
    times = list(map(db.scalar, queries))
    return Moment.of(min((time for time in times if time is not None), default=None))


def _request_ids(db: Connection, terms: SearchTerms) -> Iterator[list[str]]:
    """Callers choose their own ids and trace ids, so these never win over a request id."""
    for ids in (terms.named, [terms.whole, *terms.uuids]):
        yield _known(db, ids)
    others = _spellings([terms.whole, *terms.named, *terms.uuids, *terms.words])
    for column in (requests.c.upstream_request_id, requests.c.client_request_id):
        yield _ids(db, requests.c.id, column.in_(others))
    yield _known(db, terms.words)
    if terms.trace_ids:
        yield _of_traces(db, requests.c.trace_id.in_(terms.trace_ids), terms.trace_ids)
    if parts := _spellings(terms.beginnings):
        yield _union(_ids(db, column, _begins(column, parts)) for column in _REQUEST_ID_COLUMNS)
        traces = _ids(db, spans.c.trace_id, _begins(spans.c.trace_id, parts))
        yield _of_traces(db, _begins(requests.c.trace_id, parts), traces)
    if not terms.trace_ids and not terms.uuids:
        yield _among_recent(db, terms.whole)


_REQUEST_ID_COLUMNS = (requests.c.id, spans.c.request_id, logs.c.request_id)


def _known(db: Connection, ids: list[str]) -> list[str]:
    if not (spelled := _spellings(ids)):
        return []
    found = _union(_ids(db, column, column.in_(spelled)) for column in _REQUEST_ID_COLUMNS)
    # A span that spells a request's id in another case does not make it a second request.
    return [one for one in found if one == one.lower() or one.lower() not in found]


def _of_traces(db: Connection, recorded: ColumnElement[bool], trace_ids: list[str]) -> list[str]:
    carrying = and_(spans.c.trace_id.in_(trace_ids), spans.c.request_id.is_not(None))
    return _ids(db, requests.c.id, recorded) or _ids(db, spans.c.request_id, carrying)


def _among_recent(db: Connection, text: str) -> list[str]:
    if " " not in text and len(text) >= _MIN_MIDDLE:
        columns = [requests.c.id, requests.c.client_request_id, requests.c.upstream_request_id]
    elif len(text) >= _MIN_SENTENCE:
        columns = [requests.c.sentence]
    else:
        return []
    latest = db.scalar(select(func.max(requests.c.seq))) or 0
    holding = or_(*(column.icontains(text, autoescape=True) for column in columns))
    query = select(requests.c.id).where(requests.c.seq > latest - _RECENT, holding)
    return list(db.scalars(query.order_by(requests.c.seq.desc()).limit(MAX_MATCHES + 1)))


def _lone_trace(db: Connection, terms: SearchTerms) -> str | None:
    """A trace in which no span has a request id."""
    if parts := terms.trace_ids or [part.lower() for part in terms.beginnings]:
        found = _ids(db, spans.c.trace_id, _begins(spans.c.trace_id, parts))
        return found[0] if len(found) == 1 else None
    return None


def _summaries(db: Connection, ids: list[str]) -> list[RequestSummary]:
    known = {row.id: summary_of(row) for row in db.execute(RECORDS.where(requests.c.id.in_(ids)))}
    for request_id in set(ids) - known.keys():
        if story := story_of_request(db, request_id):
            known[request_id] = summary_of_story(story)
    return sorted(known.values(), key=lambda summary: summary.time, reverse=True)


def _ids(db: Connection, column: ColumnElement[str], where: ColumnElement[bool]) -> list[str]:
    return list(db.scalars(select(column).distinct().where(where).limit(MAX_MATCHES + 1)))


def _begins(column: ColumnElement[str], parts: list[str]) -> ColumnElement[bool]:
    """Ranges, which an index serves in both databases. LIKE would not."""
    return or_(*(and_(column >= part, column < f"{part}\U0010ffff") for part in parts))


def _spellings(ids: Iterable[str]) -> list[str]:
    return _union((one, one.lower(), one.upper()) for one in ids)


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(one for group in groups for one in group))
