"""Finds the requests that pasted text refers to: by exact ids first, then by looser matches."""

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from sqlalchemy import Column, Connection, and_, func, or_, select

from tellwhy import scrub
from tellwhy_services.queries.names import accounts_named
from tellwhy_services.queries.pastes import (
    MIN_LIKELY_LENGTH,
    PRINTED_LENGTH,
    IdPart,
    SearchTerms,
    only_words,
    parse_paste,
    with_hyphens,
)
from tellwhy_services.queries.requests import (
    CANCELLED,
    FAILED,
    RECORDS,
    Condition,
    summary_of,
    summary_of_story,
)
from tellwhy_services.queries.story import add_context, story_of_request, story_of_trace
from tellwhy_services.queries.views import Matches, Moment, RequestSummary, Story
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.schema import logs, requests, spans

PAGE_SIZE = 20
MAX_MATCHES = 20_000
# No index helps to find the middle of a foreign id, or a sentence, so only the latest are read.
_RECENT_REQUESTS = 50_000
_RECENT_FAILURES = 20_000
_TIMEOUT_QUERY = "timeout"
_MIN_SENTENCE_LENGTH = 16
# A shorter id of another service may equal a port or a ticket's number by chance.
_MIN_UNIQUE_LENGTH = 16
_HEX = re.compile("[0-9a-f-]+", re.IGNORECASE)
_SPAN_ID = re.compile("[0-9a-f]{16}")
_MAX_NAME_LENGTH = 200
_MAX_ACCOUNTS = 10
_MAX_WITHOUT_RECORD = 200
_FOREIGN_IDS = {"upstream_request_id": "provider's", "client_request_id": "caller's"}


class Certainty(IntEnum):
    """How far a single match can be trusted."""

    CHANCE = 0
    LIKELY = 1
    CERTAIN = 2


class _Strength(IntEnum):
    """Which id wins where a text holds several."""

    SHORT = 0
    # A trace's, a caller's or a provider's. Callers choose some of these.
    FOREIGN = 1
    REQUEST = 2


class _SearchResult(NamedTuple):
    """`query` repeats the search. It is made of stored text, so it is safe in a URL."""

    ids: list[str]
    matched: str
    query: str
    certainty: Certainty


def explain(
    store: Store,
    pasted: str,
    settings: Settings | None = None,
    *,
    at_least: Certainty | None = Certainty.LIKELY,
    offset: int = 0,
) -> Story | Matches:
    """The story if one request matches with the certainty `at_least`; with None, always a list.

    Empty or overlong text is an `InputError`.
    """
    terms = parse_paste(pasted)
    with store.read() as db:
        found, unknown = _by_ids(db, terms)
        found = found or next((one for one in _loose_searches(db, terms) if one.ids), None)
        not_found = _not_found(db, unknown, found) if found else []
        if found and len(found.ids) == 1 and at_least is not None and found.certainty >= at_least:
            if story := _story(db, found.ids[0]):
                story.matched = None if found.certainty is Certainty.CERTAIN else found.matched
                story.not_found = not_found
                add_context(db, story, settings)
                return story
        matches = _matches(db, terms, found, offset)
        matches.not_found = not_found
        return matches


def oldest(db: Connection) -> Moment | None:
    """The time of the oldest stored request, span or log line."""
    queries = [select(func.min(table.c.time)) for table in (requests, spans)]
    # The server's own start-up lines belong to no request.
    queries.append(select(logs.c.time).where(~logs.c.own).order_by(logs.c.time).limit(1))
    times = list(map(db.scalar, queries))
    return Moment.of(min((time for time in times if time is not None), default=None))


def _matches(
    db: Connection, terms: SearchTerms, found: _SearchResult | None, offset: int
) -> Matches:
    ids = found.ids if found else []
    could_be_a_name = len(terms.whole) <= _MAX_NAME_LENGTH
    named = accounts_named(db, terms.whole) if could_be_a_name else []
    return Matches(
        matches=_summaries(db, ids[offset : offset + PAGE_SIZE]),
        more=len(ids) > offset + PAGE_SIZE,
        oldest=oldest(db),
        total=len(ids),
        offset=offset,
        matched=found.matched if found else None,
        query=terms.whole if named else found.query if found else None,
        accounts=named[:_MAX_ACCOUNTS],
        total_accounts=len(named),
        client_timeout=terms.has_timeout_error and (not found or found.query == _TIMEOUT_QUERY),
    )


def _by_ids(db: Connection, terms: SearchTerms) -> tuple[_SearchResult | None, list[str]]:
    """The requests that the strongest ids name, and the ids that name none.

    A weaker id can only narrow down what a stronger one found.
    """
    long_words = (word for word in terms.words if len(word) >= _MIN_UNIQUE_LENGTH)
    looked_up = {
        one: _look_up(db, one) for one in dict.fromkeys([*terms.ids, terms.whole, *long_words])
    }
    ranked = sorted(filter(None, looked_up.values()), key=lambda pair: pair[0], reverse=True)
    groups: list[_SearchResult] = []
    for strength, result in ranked:
        named = set(result.ids)
        for index, group in enumerate(groups):
            if shared := [id_ for id_ in group.ids if id_ in named]:
                if len(shared) < len(group.ids):
                    groups[index] = _joined([group, result], shared)
                break
        else:
            if strength == ranked[0][0]:
                groups.append(result)
    unknown = [one for one in terms.ids if not looked_up[one]]
    if not groups:
        return None, unknown
    found = _joined(groups, _union(group.ids for group in groups))
    is_doubtful = unknown and ranked[0][0] is _Strength.SHORT
    return found._replace(certainty=Certainty.LIKELY) if is_doubtful else found, unknown


def _look_up(db: Connection, given: str) -> tuple[_Strength, _SearchResult] | None:
    """Indexed searches only."""
    if len(given) > _MAX_NAME_LENGTH:
        return None
    is_short = len(given) < _MIN_UNIQUE_LENGTH
    if (result := _by_id(db, [given, with_hyphens(given)])).ids:
        return _Strength.SHORT if is_short else _Strength.REQUEST, result
    is_prefix = IdPart(given, "").digits >= PRINTED_LENGTH
    if is_prefix and _HEX.fullmatch(given) and (result := _by_part(db, IdPart(given, ""))).ids:
        return _Strength.REQUEST, result
    for result in _by_foreign_id(db, _spellings([given, with_hyphens(given)]), Certainty.CERTAIN):
        return _Strength.SHORT if is_short else _Strength.FOREIGN, result
    if is_prefix and _HEX.fullmatch(given) and (result := _by_trace(db, given.lower())).ids:
        return _Strength.FOREIGN, result
    return None


def _joined(results: list[_SearchResult], ids: list[str]) -> _SearchResult:
    matched = " ".join(dict.fromkeys(one.matched for one in results))
    queries = [one.query for one in results]
    # Labelled, so that each is read as an id again when the query is pasted.
    labelled = (one if " " in one or len(queries) == 1 else f"(req {one})" for one in queries)
    return _SearchResult(ids, matched, " ".join(labelled), Certainty.CERTAIN)


def _not_found(db: Connection, unknown: list[str], found: _SearchResult) -> list[str]:
    """Leaves out span ids and account ids, which log lines hold beside the request's."""
    ids = [
        one
        for one in unknown
        if len(one) >= PRINTED_LENGTH
        and not _SPAN_ID.fullmatch(one)
        and one.lower() not in found.query.lower()
    ]
    of_account = select(requests.c.seq).limit(1)
    return [scrub(one) for one in ids if not db.scalar(of_account.filter_by(account_id=one))]


def _loose_searches(db: Connection, terms: SearchTerms) -> Iterator[_SearchResult]:
    """Fallbacks for text with no stored id, the most reliable first."""
    long = [part for part in terms.parts if part.digits >= PRINTED_LENGTH]
    short = [part for part in terms.parts if part not in long]
    for part in long:
        yield from _by_ends(db, part)
    yield _by_id(db, terms.words)._replace(certainty=Certainty.LIKELY)
    yield from _by_foreign_id(db, _spellings(terms.words), Certainty.LIKELY)
    # A whole id that is not stored must not open another request with the same sentence.
    if not terms.has_whole_id and (told := _by_sentence(db, terms.whole)).ids:
        # A few digits beside a sentence may be a ticket's number. They can only narrow it down.
        yield from (_intersection(told, _by_part(db, part)) for part in short)
        yield told
    for part in short:
        yield from _by_ends(db, part)
    for part in terms.parts:
        yield from _by_middle(db, part, foreign=" " not in terms.whole)
    if terms.has_timeout_error and not terms.has_whole_id:
        matched = "These are the latest requests whose callers hung up."
        yield _SearchResult(_latest(db, CANCELLED), matched, _TIMEOUT_QUERY, Certainty.CHANCE)


def _intersection(told: _SearchResult, part: _SearchResult) -> _SearchResult:
    with_sentence = set(told.ids)
    ids = [id_ for id_ in part.ids if id_ in with_sentence]
    matched, query = f"{told.matched} {part.matched}", f"{told.query} (req {part.query})"
    return _SearchResult(ids, matched, query, Certainty.LIKELY)


def _by_ends(db: Connection, part: IdPart) -> Iterator[_SearchResult]:
    yield _by_part(db, part)
    if not part.ends:
        yield _by_trace(db, part.begins.lower())


def _by_id(db: Connection, ids: list[str]) -> _SearchResult:
    spelled = _spellings(ids)
    found = _latest(db, requests.c.id.in_(spelled)) if spelled else []
    if len({one.lower() for one in ids}) > len(found):
        carried = (_distinct(db, column, column.in_(spelled)) for column in _CARRIED_IDS)
        found = _union([found, *carried])
    # A span that spells a request's id in another case does not make it a second request.
    found = [one for one in found if one == one.lower() or one.lower() not in found]
    query = " ".join(f"(req {one})" for one in found)
    return _SearchResult(
        found, f"The request id is {' or '.join(found)}.", query, Certainty.CERTAIN
    )


_CARRIED_IDS = (spans.c.request_id, logs.c.request_id)


def _by_foreign_id(db: Connection, ids: list[str], certainty: Certainty) -> Iterator[_SearchResult]:
    for name, whose in _FOREIGN_IDS.items() if ids else ():
        column = requests.c[name]
        if stored := _distinct(db, column, column.in_(ids)):
            matched = f"The {whose} id is {' or '.join(stored)}."
            yield _SearchResult(
                _latest(db, column.in_(stored)), matched, " ".join(stored), certainty
            )


def _by_trace(db: Connection, beginning: str) -> _SearchResult:
    """For a trace in which no span has a request id, the result is the trace id."""
    traces = _distinct(db, spans.c.trace_id, _begins(spans.c.trace_id, beginning))
    carrying = and_(spans.c.trace_id.in_(traces), spans.c.request_id.is_not(None))
    ids = (
        _latest(db, _begins(requests.c.trace_id, beginning))
        or (traces and _distinct(db, spans.c.request_id, carrying))
        or traces
    )
    # Received requests with no id of their own are named after their trace.
    if len(traces) == 1 < len(ids) and all(one.startswith(f"{traces[0]}-") for one in ids):
        ids = traces
    matched = f"The trace id {'is' if len(beginning) == 32 else 'begins with'} {beginning}."
    return _SearchResult(ids, matched, beginning, _certainty(IdPart(beginning, "")))


def _by_part(db: Connection, part: IdPart) -> _SearchResult:
    def fits(column: Column[str]) -> Condition:
        spelled = _spellings([part.begins, with_hyphens(part.begins)])
        beginnings = (_begins(column, one) for one in spelled)
        endings = {part.ends, with_hyphens(part.ends, at_end=True)}
        ending = or_(*(column.endswith(one, autoescape=True) for one in endings))
        return and_(or_(*beginnings), ending) if part.begins else _by_index_scan(ending)

    ids = _latest(db, fits(requests.c.id))
    if part.begins:
        ids = _union([ids, *(_distinct(db, column, fits(column)) for column in _CARRIED_IDS)])
    said = (f"{verb} with {text}" for verb, text in zip(part._fields, part, strict=True) if text)
    query = "...".join(part).removesuffix("...")
    return _SearchResult(ids, f"The request id {' and '.join(said)}.", query, _certainty(part))


def _by_middle(db: Connection, part: IdPart, foreign: bool) -> Iterator[_SearchResult]:
    if all(part) or len(text := "".join(part)) < MIN_LIKELY_LENGTH:
        return
    certainty = min(_certainty(part), Certainty.LIKELY)
    ids = _latest(db, _by_index_scan(requests.c.id.contains(text.lower(), autoescape=True)))
    yield _SearchResult(ids, f"The request id contains {text}.", text, certainty)
    if foreign:
        recent = (
            requests.c.seq > (db.scalar(select(func.max(requests.c.seq))) or 0) - _RECENT_REQUESTS
        )
        holding = or_(*(requests.c[name].icontains(text, autoescape=True) for name in _FOREIGN_IDS))
        query = select(requests.c.id).where(recent, holding).order_by(requests.c.seq.desc())
        matched = f"The caller's or the provider's id contains {text}."
        yield _SearchResult(list(db.scalars(query.limit(MAX_MATCHES))), matched, text, certainty)


def _by_sentence(db: Connection, pasted: str) -> _SearchResult:
    """The sentence, or its message alone, may be inside the text. Or the text is a part of it."""
    words = only_words(pasted)

    @cache
    def shared(sentence: str) -> str:
        said = only_words(sentence)
        if len(said) >= _MIN_SENTENCE_LENGTH and said[:_MIN_SENTENCE_LENGTH] in words:
            for part in (sentence, sentence.partition(" — ")[0]):
                if len(needed := only_words(part)) >= _MIN_SENTENCE_LENGTH and needed in words:
                    return part
        return words if words in said else ""

    if " " not in words or len(words) < _MIN_SENTENCE_LENGTH:
        return _SearchResult([], "", "", Certainty.CHANCE)
    latest = select(requests.c.id, requests.c.sentence).where(FAILED)
    rows = db.execute(latest.order_by(requests.c.time.desc()).limit(_RECENT_FAILURES))
    texts = {id_: shared((sentence or "").partition(" (req ")[0]) for id_, sentence in rows}
    best = max(texts.values(), key=len, default="")
    ids = [id_ for id_, text in texts.items() if best and text == best]
    matched = f"The error's sentence says: “{best}”"
    return _SearchResult(ids, matched, best, Certainty.LIKELY)


def _certainty(part: IdPart) -> Certainty:
    if len(part.begins) >= PRINTED_LENGTH:
        return Certainty.CERTAIN
    return Certainty.LIKELY if part.digits >= MIN_LIKELY_LENGTH else Certainty.CHANCE


def _story(db: Connection, id_: str) -> Story | None:
    return story_of_request(db, id_) or story_of_trace(db, id_)


def _summaries(db: Connection, ids: list[str]) -> list[RequestSummary]:
    known = {row.id: summary_of(row) for row in db.execute(RECORDS.where(requests.c.id.in_(ids)))}
    for id_ in set(ids) - known.keys():
        if story := _story(db, id_):
            known[id_] = summary_of_story(story)
    return sorted(known.values(), key=lambda summary: summary.time, reverse=True)


def _latest(db: Connection, where: Condition) -> list[str]:
    query = select(requests.c.id).where(where).order_by(requests.c.time.desc())
    return list(db.scalars(query.limit(MAX_MATCHES)))


def _by_index_scan(where: Condition) -> Condition:
    """Forces a scan of the id index, which is a tenth of the size of the table."""
    return requests.c.id.in_(select(requests.c.id).where(where).correlate(None))


def _distinct(db: Connection, column: Column[str], where: Condition) -> list[str]:
    return list(db.scalars(select(column).distinct().where(where).limit(_MAX_WITHOUT_RECORD)))


def _begins(column: Column[str], part: str) -> Condition:
    """A range, which an index serves in both databases. LIKE would not."""
    return and_(column >= part, column < f"{part}\U0010ffff")


def _spellings(ids: Iterable[str]) -> list[str]:
    return _union((one, one.lower(), one.upper()) for one in ids)


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(one for group in groups for one in group))
