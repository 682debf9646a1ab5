"""From pasted text to the requests that it could mean, by the surest clue that finds any."""

from collections.abc import Iterable, Iterator

from sqlalchemy import ColumnElement, Connection, and_, func, or_, select

from tellwhy_services.queries.clues import Clues, read_clues
from tellwhy_services.queries.records import RECORDS, summary_of, summary_of_story
from tellwhy_services.queries.story import story_of_request, story_of_trace
from tellwhy_services.queries.views import Matches, Moment, RequestSummary, Story
from tellwhy_services.store import Store
from tellwhy_services.store.schema import logs, requests, spans

MAX_MATCHES = 20
# No index helps to find the middle of an id, or a sentence, so only the latest records are read.
_RECENT = 50_000
_SHORTEST_MIDDLE = 6
_SHORTEST_SENTENCE = 20


def explain(store: Store, pasted: str) -> Story | Matches:
    """The story if exactly one request matches. Empty or endless text raises `SetupError`."""
    clues = read_clues(pasted)
    with store.read() as db:
        found = next(filter(None, _request_ids(db, clues)), [])
        if len(found) == 1 and (story := story_of_request(db, found[0])):
            return story
        if not found and (trace_id := _lone_trace(db, clues)):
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


def _request_ids(db: Connection, clues: Clues) -> Iterator[list[str]]:
    """Callers choose their own ids and trace ids, so these never win over a request id."""
    for ids in (clues.named, [clues.whole, *clues.uuids]):
        yield _known(db, ids)
    others = _spellings([clues.whole, *clues.named, *clues.uuids, *clues.words])
    for column in (requests.c.upstream_request_id, requests.c.client_request_id):
        yield _ids(db, requests.c.id, column.in_(others))
    yield _known(db, clues.words)
    if clues.trace_ids:
        yield _of_traces(db, requests.c.trace_id.in_(clues.trace_ids), clues.trace_ids)
    if parts := _spellings(clues.beginnings):
        yield _union(_ids(db, column, _begins(column, parts)) for column in _REQUEST_ID_COLUMNS)
        traces = _ids(db, spans.c.trace_id, _begins(spans.c.trace_id, parts))
        yield _of_traces(db, _begins(requests.c.trace_id, parts), traces)
    if not clues.trace_ids and not clues.uuids:
        yield _among_recent(db, clues.whole)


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
    if " " not in text and len(text) >= _SHORTEST_MIDDLE:
        columns = [requests.c.id, requests.c.client_request_id, requests.c.upstream_request_id]
    elif len(text) >= _SHORTEST_SENTENCE:
        columns = [requests.c.sentence]
    else:
        return []
    latest = db.scalar(select(func.max(requests.c.seq))) or 0
    holding = or_(*(column.icontains(text, autoescape=True) for column in columns))
    query = select(requests.c.id).where(requests.c.seq > latest - _RECENT, holding)
    return list(db.scalars(query.order_by(requests.c.seq.desc()).limit(MAX_MATCHES + 1)))


def _lone_trace(db: Connection, clues: Clues) -> str | None:
    """A trace in which no span has a request id."""
    if parts := clues.trace_ids or [part.lower() for part in clues.beginnings]:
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
