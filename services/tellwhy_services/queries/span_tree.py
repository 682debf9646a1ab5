"""Spans in tree order. Traces come from outside, so they may have cycles and orphans."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tellwhy_services.queries.views import Span

_Key = tuple[str, str | None]


def in_tree_order(spans: Iterable[Span]) -> list[Span]:
    """Each span once, after its parent, with its `depth` set.

    A span whose parent is missing is a root, and so is the first one of a cycle.
    """
    by_key = {_key(span): span for span in spans}
    by_start = sorted(by_key.values(), key=lambda span: (span.time, -span.duration_s, span.span_id))
    children = defaultdict(list)
    for span in by_start:
        children[_parent_key(span)].append(span)
    ordered: dict[_Key, Span] = {}
    for unplaced in by_start:
        if _key(unplaced) in ordered:
            continue
        stack = [(_root_of(unplaced, by_key), 0)]
        while stack:
            span, depth = stack.pop()
            if _key(span) not in ordered:
                span.depth = depth
                ordered[_key(span)] = span
                stack += [(child, depth + 1) for child in reversed(children[_key(span)])]
    return list(ordered.values())


class Branch(NamedTuple):
    """`spans` are a request's own and their ancestors, and `others` the rest of the trace.

    `forks` are the ids of the ancestors from which other branches hang too.
    """

    spans: list[Span]
    others: list[Span]
    forks: set[str]


def branch_of(ordered: Sequence[Span], is_own: Callable[[Span], bool], alias: str | None) -> Branch:
    """A span that `is_own` passes that on to its descendants, down to another request's id.

    `alias` is a second id of this request.
    """
    path: list[tuple[Span, bool]] = []
    kept: set[_Key] = set()
    own: set[_Key] = set()
    for span in ordered:
        del path[span.depth :]
        ours = is_own(span) or bool(path and path[-1][1] and span.request_id in (None, alias))
        path.append((span, ours))
        if ours:
            own.add(_key(span))
            for ancestor, _ in reversed(path):
                if _key(ancestor) in kept:
                    break
                kept.add(_key(ancestor))
    others = [span for span in ordered if _key(span) not in kept]
    parents = set(map(_parent_key, others)) - own
    for span in reversed(ordered):
        if _key(span) in parents and _parent_key(span) not in own:
            parents.add(_parent_key(span))
    spans = [span for span in ordered if _key(span) in kept]
    return Branch(spans, others, {span.span_id for span in spans if _key(span) in parents})


def most_relevant(ordered: Sequence[Span], count: int) -> list[Span]:
    """At most `count`, preferring the gateway's, then the failed, then the shallowest."""
    ranked = sorted(ordered, key=lambda span: (not span.own, not span.failed, span.depth))
    chosen = set(map(_key, ranked[:count]))
    return [span for span in ordered if _key(span) in chosen]


def _root_of(span: Span, by_key: dict[_Key, Span]) -> Span:
    seen = set()
    while _key(span) not in seen and _parent_key(span) in by_key:
        seen.add(_key(span))
        span = by_key[_parent_key(span)]
    return span


def _key(span: Span) -> _Key:
    return span.trace_id, span.span_id


def _parent_key(span: Span) -> _Key:
    return span.trace_id, span.parent_id
