"""The pieces of work in a trace. It does no I/O.

Work is an outermost server span, a consumer span, or another root that has model calls or our
attributes. The same spans always give the same work, so a trace is read again as it grows.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tellwhy._internal import attributes as names
from tellwhy_services.ingest.conventions import HTTP_STATUS, mark_of, route_operation
from tellwhy_services.ingest.failures import error_of
from tellwhy_services.ingest.values import Attributes, is_true, name_in, number_in, url_in
from tellwhy_services.store.rows import Row

Children = dict[str, list[Row]]

# nginx, Traefik, Kong and Caddy use 499, and AWS's load balancer 460.
_HANG_UP_STATUSES = (499, 460)
_GRPC_CANCELLED = 1
_MAX_BATCH_DEPTH = 8
_MAX_PATH_LENGTH = 200
_OUR_MARKS = frozenset((names.ACCOUNT_ID, names.ERROR_CODE))


class Work:
    """One piece of work's `spans`, each after its parent.

    `attributes` are all of theirs together, and `answering` are the spans that say how the caller
    was answered. `operation` is that of its route, and `is_side_route` is true of a route that a
    protocol has but that calls no model.
    """

    __slots__ = (
        "answering",
        "attributes",
        "hung_up",
        "is_side_route",
        "operation",
        "path",
        "root",
        "spans",
        "status",
    )

    def __init__(self, spans: list[Row]) -> None:
        self.root = root = spans[0]
        self.spans = spans
        self.attributes: Attributes = {}
        # Where two spans differ, the outer one wins.
        for span in reversed(spans):
            self.attributes |= span["attributes"]
        self.answering = _answering(spans)
        self.path = self.status = self.operation = None
        self.is_side_route = False
        if root["kind"] == "server":
            self.path, self.status = _path(root["attributes"]), _status(self.answering)
            method = name_in(root["attributes"], "http.request.method") or "POST"
            is_known, self.operation = route_operation(method, self.path or "")
            self.is_side_route = is_known and not self.operation
        self.hung_up = self.status in _HANG_UP_STATUSES or any(map(_hung_up, self.answering))


def work_in(by_id: dict[str, Row], account_keys: Sequence[str]) -> list[Work]:
    """In one trace's spans. A parent that has not arrived may never come."""
    children = children_of(by_id.values())
    roots = [
        span
        for span in by_id.values()
        if span["parent_id"] not in by_id or span["parent_id"] == span["span_id"]
    ]
    found: list[Work] = []
    for root in roots:
        inside = _split_off(root, children, roots)
        if root["kind"] == "server":
            found.append(Work(inside))
        else:
            branches = _by_account(inside, account_keys, _MAX_BATCH_DEPTH)
            found += (Work(it) for it in branches if _is_work(it))
    return found


def children_of(spans: Iterable[Row]) -> Children:
    """The latest first, so that their order does not depend on how they arrived."""
    children = defaultdict(list)
    for span in spans:
        if span["parent_id"] and span["parent_id"] != span["span_id"]:
            children[span["parent_id"]].append(span)
    for siblings in children.values():
        if len(siblings) > 1:
            siblings.sort(key=lambda span: (span["time"], span["span_id"]), reverse=True)
    return children


def with_descendants(root: Row, children: Children) -> list[Row]:
    found = [root]
    for span in found:
        found += (one for one in children.get(span["span_id"], ()) if one is not root)
    return found


def span_reference(span: Row) -> str:
    """The id of work that has no other."""
    return f"{span['trace_id']}-{span['span_id']}"


def end_of(span: Row) -> float:
    return float(span["time"] + span["duration_s"])


def _is_boundary(span: Row) -> bool:
    return span["kind"] in ("server", "consumer") or names.WORK in span["attributes"]


def _is_work(spans: list[Row]) -> bool:
    root = spans[0]
    is_marked = not root["parent_id"] and not _OUR_MARKS.isdisjoint(root["attributes"])
    return is_marked or _is_boundary(root) or any(map(mark_of, spans))


def _split_off(root: Row, children: Children, roots: list[Row]) -> list[Row]:
    """The spans of the root's own work. Those that begin other work are added to `roots`."""
    inside, served_elsewhere = [root], set()
    is_boundary = _is_boundary(root)
    for span in inside:
        for child in children.get(span["span_id"], ()):
            if child["kind"] == "consumer" and not _is_same_job(root, child):
                roots.append(child)
            elif not is_boundary and _is_boundary(child):
                roots.append(child)
                served_elsewhere.add(span["span_id"])
            else:
                inside.append(child)
    return _without_calls_to_servers(inside, served_elsewhere) if served_elsewhere else inside


def _without_calls_to_servers(spans: list[Row], callers: set[str]) -> list[Row]:
    """A script's call to a traced server is that server's work, and is not counted again."""
    for span in reversed(spans):
        if span["span_id"] in callers:
            callers.add(span["parent_id"])
    gone: set[str] = set()
    for span in spans:
        if span["parent_id"] in gone or (span["span_id"] in callers and mark_of(span)):
            gone.add(span["span_id"])
    return [span for span in spans if span["span_id"] not in gone]


def _is_same_job(root: Row, consumer: Row) -> bool:
    """A task queue's instrumentation and `tellwhy.job` each open a span for one task."""
    is_ours = names.WORK in consumer["attributes"], names.WORK in root["attributes"]
    return bool(
        root["kind"] == "consumer"
        and root["service"] == consumer["service"]
        and is_ours == (True, False)
    )


def _by_account(spans: list[Row], account_keys: Sequence[str], depth: int) -> Iterator[list[Row]]:
    """A batch over many customers is no one customer's work, but each of its branches is."""
    accounts = [name_in(span["attributes"], *account_keys) for span in spans]
    if depth and len({*accounts} - {None}) > 1 and not accounts[0]:
        children = children_of(spans)
        for branch in children[spans[0]["span_id"]]:
            yield from _by_account(with_descendants(branch, children), account_keys, depth - 1)
    elif spans:
        yield spans


def _answering(spans: list[Row]) -> list[Row]:
    """A mesh's proxy, a framework and the program in it may each open a span for one request."""
    root = spans[0]
    answering, on_the_way = [root], {root["span_id"]: root}
    for span in spans[1:]:
        if (parent := on_the_way.get(span["parent_id"])) is None:
            continue
        is_local = (
            span["kind"] not in ("client", "producer") and span["service"] == parent["service"]
        )
        if is_local or _is_proxy(span) or _is_proxy(parent):
            on_the_way[span["span_id"]] = span
            if _is_boundary(span):
                answering.append(span)
    return answering


def _is_proxy(span: Row) -> bool:
    return "component" in span["attributes"] and span["attributes"]["component"] == "proxy"


def _status(answering: list[Row]) -> int | None:
    for span in answering:
        if 100 <= (status := number_in(span["attributes"], HTTP_STATUS) or 0) < 600:
            return status
    return None


def _hung_up(span: Row) -> bool:
    attributes = span["attributes"]
    if names.CANCELLED in attributes:
        return is_true(attributes[names.CANCELLED])
    # Envoy, and so Istio, also says DC of a caller that closed after a whole answer.
    return bool(span["failed"]) and (
        "DC" in str(attributes.get("response_flags")).split(",")
        or number_in(attributes, "rpc.grpc.status_code") == _GRPC_CANCELLED
        or error_of(span).is_cancellation
    )


def _path(attributes: Attributes) -> str | None:
    found = url_in(attributes, "url.path", "http.target", "http.route", "url.full")
    if found and not found.startswith("/"):
        found = "/" + found.partition("://")[2].partition("/")[2]
    return found[:_MAX_PATH_LENGTH] if found and found.isprintable() else None
