"""The requests in a trace, and each one's record. It does no I/O.

A request is an outermost server span with all that is below it. The same spans always give the
same record, so a trace is simply read again when more of it arrives.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from functools import lru_cache
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from tellwhy import Rule
from tellwhy._internal import RequestRecord, find_route
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.span_errors import CODES, name_in, number_in, with_failure
from tellwhy_services.settings.inspector import IngestSection
from tellwhy_services.store.rows import Row

# As OpenTelemetry's own SDKs name it.
UNKNOWN_SERVICE = "unknown_service"
_CLIENT_CLOSED = 499
_STATUS = "http.response.status_code"
_PROBE_AGENTS = ("kube-probe/", "ELB-HealthChecker/", "GoogleHC/", "Envoy/HC", "Consul Health")
_ERROR_LEVELS = ("ERROR", "CRITICAL", "FATAL")
_FINDABLE_ID = re.compile(r"[!-~]+")


class RequestSpans:
    """One request's `spans`, each after its parent. `attributes` are all of theirs together."""

    __slots__ = ("attributes", "path", "root", "spans")

    def __init__(self, spans: list[Row]) -> None:
        self.root, self.spans = spans[0], spans
        self.path = _path(self.root["attributes"])
        self.attributes: dict[str, Any] = {}
        # Where two spans differ, the outer one is right.
        for span in reversed(spans):
            self.attributes |= span["attributes"]

    def servers(self) -> list[Row]:
        """Any of these can have looked outermost, before its parent arrived."""
        return [span for span in self.spans if span["kind"] == "server"]

    def gave(self, record: Any) -> bool:
        """Whether a stored record was made from these spans, or from some of them."""
        made_from = record.trace_id, record.service, record.duration_s
        for span in self.servers():
            if made_from == (span["trace_id"], _service(span), span["duration_s"]):
                held = (
                    _id_in(one["attributes"], key)
                    for one in self.spans
                    for key in one["attributes"]
                )
                if record.id == span_reference(span) or record.id in held:
                    return True
        return False


def requests_in(spans: Iterable[Row]) -> Iterator[RequestSpans]:
    """The `spans` are of one trace."""
    by_id = {span["span_id"]: span for span in spans}
    children = _children(by_id.values())
    # A parent that has not arrived may be another company's, and never come.
    above = [
        span
        for span in by_id.values()
        if span["parent_id"] not in by_id or span["parent_id"] == span["span_id"]
    ]
    for span in above:
        if span["kind"] == "server":
            yield RequestSpans(_with_descendants(span, children))
        else:
            above += children.get(span["span_id"], ())


def request_with_id(spans: Sequence[Row], request_id: str | None) -> RequestSpans:
    """For spans that have no record: the outermost one that has the id, with all below it.

    Each span has its `depth`. It need not be a server's, but a server knows more than its caller.
    The gateway's spans may outlast its record, and no other span then has a say.
    """
    root = min(
        (span for span in spans if span["request_id"] == request_id),
        key=lambda one: (not one["own"], one["kind"] != "server", one["depth"], not one["failed"]),
    )
    same_trace = (span for span in spans if span["trace_id"] == root["trace_id"])
    trusted = (span for span in same_trace if span["own"] or not root["own"])
    return RequestSpans(_with_descendants(root, _children(trusted)))


def request_from_logs(lines: Sequence[Row]) -> RequestSpans:
    """For a request of which only log lines are stored: the span that they would have been."""
    coded = (line for line in lines if name_in(line["attributes"], "code") in CODES)
    errors = (line for line in lines if line["level"].upper() in _ERROR_LEVELS)
    telling = next(coded, None) or next(errors, None)
    line, attributes = telling or lines[0], {}
    if (code := name_in(line["attributes"], "code")) in CODES:
        attributes = {
            names.ERROR_CODE: code,
            names.ERROR_SENTENCE: line["message"],
            names.ERROR_DETAIL: line["attributes"].get("detail"),
            names.ERROR_CAUSE: line["attributes"].get("cause"),
        }
    span = dict.fromkeys(("trace_id", "span_id", "parent_id", "name", "events")) | {
        "service": line["service"],
        "kind": "server",
        "time": min(one["time"] for one in lines),
        "duration_s": 0.0,
        "failed": telling is not None,
        "status_message": None if attributes else line["message"],
        "attributes": attributes,
    }
    return RequestSpans([span])


def span_reference(span: Row) -> str:
    """The id of a request that has no other."""
    return f"{span['trace_id']}-{span['span_id']}"


class RecordMaker:
    """Makes records as the config says."""

    def __init__(self, section: IngestSection, rules: Sequence[Rule] = ()) -> None:
        self._id_keys = (names.REQUEST_ID, *section.request_id_attributes)
        self._account_keys = (names.ACCOUNT_ID, *section.account_attributes)
        ignored = re.compile("|".join(map(translate, section.ignored_routes)) or "(?!)")
        self._is_ignored = lru_cache(1024)(ignored.match)
        self._rules = rules

    def is_noise(self, request: RequestSpans) -> bool:
        """A health probe, a browser's preflight, or a scanner that tries an unknown path."""
        attributes, path = request.root["attributes"], request.path
        if (
            self._is_ignored(path or request.root["name"].rpartition(" ")[2])
            or attributes.get("http.request.method") == "OPTIONS"
            or str(
                attributes.get("user_agent.original") or attributes.get("http.user_agent")
            ).startswith(_PROBE_AGENTS)
        ):
            return True
        return (
            number_in(attributes, _STATUS) in (404, 405)
            and not ("http.route" in attributes or "/v1/" in (path or ""))
            and not name_in(request.attributes, names.ERROR_CODE, *self._account_keys)
            and not any(span["kind"] == "client" for span in request.spans)
        )

    def possible_ids(self, request: RequestSpans) -> set[str]:
        """Every id that a record made from some of these spans can have."""
        ids = {_id_in(span["attributes"], key) for span in request.spans for key in self._id_keys}
        return {*filter(None, ids), *map(span_reference, request.servers())}

    def record(self, request: RequestSpans) -> RequestRecord:
        root, known = request.root, request.attributes
        ids = [found for key in self._id_keys if key in known and (found := _id_in(known, key))]
        request_id = ids[0] if ids else span_reference(root)
        answering = _answering(request)
        status = _status(answering)
        upstream_id = name_in(known, names.UPSTREAM_REQUEST_ID, "gen_ai.response.id")
        record = RequestRecord(
            id=request_id,
            time=root["time"],
            duration_s=root["duration_s"],
            trace_id=root["trace_id"],
            service=_service(root),
            route=name_in(root["attributes"], "http.route") or request.path,
            inference=_is_inference(request),
            account_id=name_in(known, *self._account_keys),
            connection=name_in(known, names.CONNECTION),
            own_key=is_true(known.get(names.OWN_KEY)),
            model=name_in(known, "gen_ai.request.model", "llm.model_name"),
            stream=is_true(known.get("gen_ai.request.stream") or known.get("llm.is_streaming")),
            client_request_id=name_in(known, names.CLIENT_REQUEST_ID)
            or next(filter(request_id.__ne__, ids), None),
            upstream_request_id=None if upstream_id == request_id else upstream_id,
            status=status,
            input_tokens=number_in(known, "gen_ai.usage.input_tokens"),
            output_tokens=number_in(known, "gen_ai.usage.output_tokens"),
        )
        failed = next(filter(itemgetter("failed"), answering), None)
        hung_up = status == _CLIENT_CLOSED or is_true(root["attributes"].get(names.CANCELLED))
        if hung_up and name_in(root["attributes"], names.ERROR_CODE) not in CODES:
            return replace(record, cancelled=True)
        return with_failure(record, failed, request.spans, self._rules) if failed else record


def _is_inference(request: RequestSpans) -> bool:
    """Whether a success shows that the account is served. Some routes work on a spent key too."""
    method = name_in(request.root["attributes"], "http.request.method") or "POST"
    if (known := _is_inference_route(method, request.path or "")) is not None:
        return known
    # A GET is somebody's dashboard, unless the service itself says that it is a customer's call.
    is_call = names.ACCOUNT_ID in request.attributes or "gen_ai.request.model" in request.attributes
    return is_call or method not in ("GET", "HEAD")


@lru_cache(1024)
def _is_inference_route(method: str, path: str) -> bool | None:
    """None if no protocol has it. A service may have the API under a prefix, or without /v1."""
    route, _ = find_route(method, "/v1/" + path.rpartition("/v1/")[2].lstrip("/"))
    return None if route is None else route.operation is not None


def _answering(request: RequestSpans) -> list[Row]:
    """The spans that say how the caller was answered. A call that failed on the way does not.

    A framework and the program in it may each open a server span for the same request.
    """
    root = request.root
    answering, in_process = [root], {root["span_id"]}
    for span in request.spans[1:]:
        is_local = span["service"] == root["service"] and span["kind"] not in ("client", "producer")
        if is_local and span["parent_id"] in in_process:
            in_process.add(span["span_id"])
            if span["kind"] == "server":
                answering.append(span)
    return answering


def _status(answering: list[Row]) -> int | None:
    for span in answering:
        if 100 <= (status := number_in(span["attributes"], _STATUS) or 0) < 600:
            return status
    return None


def _children(spans: Iterable[Row]) -> dict[str, list[Row]]:
    """In an order that does not depend on how they arrived: the latest first."""
    children = defaultdict(list)
    for span in spans:
        if span["parent_id"] and span["parent_id"] != span["span_id"]:
            children[span["parent_id"]].append(span)
    for siblings in children.values():
        if len(siblings) > 1:
            siblings.sort(key=lambda span: (span["time"], span["span_id"]), reverse=True)
    return children


def _with_descendants(root: Row, children: dict[str, list[Row]]) -> list[Row]:
    found = [root]
    for span in found:
        if below := children.get(span["span_id"]):
            found += [one for one in below if one is not root]
    return found


def _id_in(attributes: dict[str, Any], key: str) -> str | None:
    found = name_in(attributes, key)
    return found.lower() if found and _FINDABLE_ID.fullmatch(found) else None


def _path(attributes: dict[str, Any]) -> str | None:
    found = name_in(attributes, "url.path", "http.target", "http.route", "url.full")
    if found and not found.startswith("/"):
        found = "/" + found.partition("://")[2].partition("/")[2]
    return found and found.partition("?")[0]


def _service(span: Row) -> str:
    return span["service"] or UNKNOWN_SERVICE


def is_true(value: object) -> bool:
    return value is True or value in ("true", "True")
