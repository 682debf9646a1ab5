"""The record of one piece of work, made from its spans. It does no I/O."""

import re
from collections.abc import Sequence
from fnmatch import translate
from functools import lru_cache
from operator import itemgetter
from typing import Any

from tellwhy import Code, Reason, Rule
from tellwhy._internal import Call, RequestRecord
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.calls import Attempt, attempts_in, failed_call
from tellwhy_services.ingest.conventions import LITELLM_CALL_ID
from tellwhy_services.ingest.failures import Judge, Origin, SpanError, error_of, states_verdict
from tellwhy_services.ingest.values import Attributes, is_true, name_in, number_in, text_of
from tellwhy_services.ingest.work import Work, end_of, span_reference
from tellwhy_services.settings.inspector import IngestSection
from tellwhy_services.store.rows import Row

# As OpenTelemetry's own SDKs name it.
UNKNOWN_SERVICE = "unknown_service"
_PROBE_AGENTS = ("kube-probe/", "ELB-HealthChecker/", "GoogleHC/", "Envoy/HC", "Consul Health")
_FINDABLE_ID = re.compile(r"[!-~]+")
_NO_CALL = Call(0)
_is_failed = itemgetter("failed")
_TIMED_OUT = {names.ERROR_REASON: Reason.TIMEOUT.value}
_UNAVAILABLE = {names.ERROR_CODE: Code.UPSTREAM_UNAVAILABLE.value}


class RecordMaker:
    """Makes records as the config says."""

    def __init__(
        self, section: IngestSection, rules: Sequence[Rule] = (), *, imported: bool = False
    ) -> None:
        self.account_keys = (names.ACCOUNT_ID, *section.account_attributes)
        self._id_keys = (names.REQUEST_ID, *section.request_id_attributes)
        ignored = re.compile("|".join(map(translate, section.ignored_routes)) or "(?!)")
        self._is_ignored = lru_cache(1024)(ignored.match)
        self._judge = Judge(rules)
        self._imported = imported

    def record_to_store(self, work: Work) -> RequestRecord | None:
        """None for a probe, and for work that tells nothing of anybody's service.

        A success with no call is kept, because it clears a failure on its own route.
        """
        if work.root["kind"] == "server" and self._is_probe(work):
            return None
        record = self.record(work)
        if record.inference or work.is_side_route:
            return record
        is_someones = work.root["kind"] == "server" or record.account_id
        is_refusal = not record.code and any(map(_is_failed, work.answering))
        return record if is_someones and not is_refusal else None

    def record(self, work: Work) -> RequestRecord:
        root, known = work.root, work.attributes
        attempts = attempts_in(work, self._judge)
        outcome = self._outcome(work, attempts)
        last = attempts[-1].call if attempts else _NO_CALL
        ids = [found for key in self._id_keys if key in known and (found := _id_in(known, key))]
        request_id = ids[0] if ids else span_reference(root)
        upstream_id = last.request_id or name_in(known, names.UPSTREAM_REQUEST_ID)
        operation = last.operation or work.operation
        return RequestRecord(
            request_id,
            root["time"],
            root["duration_s"],
            root["trace_id"],
            root["span_id"],
            root["service"] or UNKNOWN_SERVICE,
            self._imported,
            route=name_in(root["attributes"], "http.route") or work.path or root["name"] or None,
            inference=outcome.pop("inference", False) or operation is not None,
            operation=operation,
            account_id=name_in(known, *self.account_keys),
            key_id=name_in(known, names.KEY_ID),
            connection=last.connection or name_in(known, names.CONNECTION),
            own_key=last.own_key or is_true(known.get(names.OWN_KEY)),
            model=last.model or name_in(known, "gen_ai.request.model"),
            stream=last.stream or is_true(known.get("gen_ai.request.stream")),
            client_request_id=name_in(known, names.CLIENT_REQUEST_ID)
            or next(filter(request_id.__ne__, ids), None),
            upstream_request_id=None if upstream_id == request_id else upstream_id,
            status=work.status,
            upstream_status=last.status,
            input_tokens=last.input_tokens or number_in(known, "gen_ai.usage.input_tokens"),
            output_tokens=last.output_tokens or number_in(known, "gen_ai.usage.output_tokens"),
            calls=tuple(one.call for one in attempts),
            **outcome,
        )

    def _is_probe(self, work: Work) -> bool:
        attributes = work.root["attributes"]
        agent = attributes.get("user_agent.original") or attributes.get("http.user_agent")
        return bool(
            self._is_ignored(work.path or work.root["name"].rpartition(" ")[2])
            or attributes.get("http.request.method") == "OPTIONS"
            or (agent and str(agent).startswith(_PROBE_AGENTS))
        )

    def _outcome(self, work: Work, attempts: list[Attempt]) -> dict[str, Any]:
        """The record's fields for a failure or a hang-up. None are set for a success.

        A call that only the work's own exception shows is added to `attempts`.
        """
        if len(attempts) > 1:
            _put_standing_failure_last(attempts)
        last = attempts[-1] if attempts else None
        failed = next(filter(_is_failed, work.answering), None)
        if stating := _stating_span(work, attempts, has_failed=bool(failed)):
            return self._as_stated(work, stating, last)
        if last and last.call.verdict:
            return _of_call(last)
        if work.hung_up:
            return {"cancelled": True}
        if last and last.call.outcome == "abandoned":
            # The service's own deadline ended the call, unless it had all the output it wanted.
            if failed and failed is not last.span:
                verdict, _ = self._judge.verdict("provider", None, stated=_TIMED_OUT)
                return RequestRecord.verdict_fields(verdict) | {"source": "transport"}
            if last.call.first_output_s is None or last.span is work.root:
                return {"cancelled": True}
        if not failed:
            return {}
        if unrecovered := _unrecovered(attempts):
            attempts.append(attempts.pop(attempts.index(unrecovered)))
            return _of_call(unrecovered)
        span, error = _own_error(work, failed)
        if error.is_from_sdk or (error.is_from_http_client and work.operation and not last):
            attempts.append(self._implied_call(work, span, error))
            return _of_call(attempts[-1])
        return self._without_failed_call(work, span, error, was_served=bool(last))

    def _as_stated(self, work: Work, span: Row, last: Attempt | None) -> dict[str, Any]:
        stated = span["attributes"]
        call = last.call if last and last.call.verdict else _NO_CALL
        error = last.error if last and last.call.verdict else None
        if not error and (own := error_of(span)).message:
            error = own
        verdict, transport_code = self._judge.verdict(
            "provider" if call.verdict else "service",
            error,
            stated=stated,
            own_key=call.own_key or is_true(work.attributes.get(names.OWN_KEY)),
            model=call.model or name_in(work.attributes, "gen_ai.request.model"),
        )
        return RequestRecord.verdict_fields(verdict) | {
            "sentence": text_of(stated.get(names.ERROR_SENTENCE)),
            "detail": text_of(stated.get(names.ERROR_DETAIL))
            or call.detail
            or (error.message if error else None),
            "source": call.source,
            "transport_code": call.transport_code or transport_code,
            "inference": not work.is_side_route and verdict.reason != "crash",
        }

    def _implied_call(self, work: Work, span: Row, error: SpanError) -> Attempt:
        """An SDK's exception shows that a call was made, though no instrumentation traced it."""
        known = work.attributes
        call = Call(
            work.root["time"],
            max(end_of(span) - work.root["time"], 0),
            connection=name_in(known, names.CONNECTION),
            model=name_in(known, "gen_ai.request.model"),
            operation=work.operation or "chat",
            own_key=is_true(known.get(names.OWN_KEY)),
        )
        return Attempt(failed_call(call, error, span, self._judge), span, error)

    def _without_failed_call(
        self, work: Work, span: Row, error: SpanError, *, was_served: bool
    ) -> dict[str, Any]:
        """A provider's vocabulary applies only to a provider's words, or a gateway's refusal."""
        origin: Origin
        stated: Attributes = {}
        quotes_provider = names.ERROR_DETAIL in span["attributes"]
        is_refusal = 400 <= (work.status or 0) < 500
        is_gateway = work.operation or LITELLM_CALL_ID in work.attributes
        if is_refusal and (quotes_provider or (is_gateway and not was_served)):
            origin = "admission"
        elif is_refusal:
            return {}
        elif quotes_provider:
            origin = "provider"
        else:
            origin = "service"
            # A proxy's 502 or 504, or a 503 that the service chose, is no crash.
            if (work.status or 0) > 500 and not error.type:
                if not (work.operation or was_served):
                    return {}
                stated = _UNAVAILABLE
        verdict, transport_code = self._judge.verdict(
            origin,
            None if origin == "service" else error,
            stated=stated,
            own_key=is_true(work.attributes.get(names.OWN_KEY)),
            model=name_in(work.attributes, "gen_ai.request.model"),
            key_budget=work.attributes.get("metadata.user_api_key_max_budget"),
        )
        crash = ": ".join(filter(None, (error.type, error.message)))
        return RequestRecord.verdict_fields(verdict) | {
            "detail": (origin == "service" and text_of(crash)) or error.detail,
            "transport_code": transport_code,
            "inference": bool(is_gateway or quotes_provider),
        }


def _stating_span(work: Work, attempts: list[Attempt], *, has_failed: bool) -> Row | None:
    """The outermost span that gives the work's verdict in our attributes.

    A call's is only that call's. If the caller was answered well, so is another service's, and
    one that a later call made up for.
    """
    if not states_verdict(work.attributes):
        return None
    calls = {one.span["span_id"] for one in attempts}
    inside = [span for span in work.spans if span["span_id"] not in calls]
    if not has_failed:
        since = attempts[-1].call.time if attempts else 0
        service = work.root["service"]
        inside = [span for span in inside if span["service"] == service and end_of(span) >= since]
    return next(
        (one for one in (*work.answering, *inside) if states_verdict(one["attributes"])), None
    )


def _of_call(attempt: Attempt) -> dict[str, Any]:
    call = attempt.call
    assert call.verdict
    return RequestRecord.verdict_fields(call.verdict) | {
        "sentence": text_of(attempt.span["attributes"].get(names.ERROR_SENTENCE)),
        "detail": call.detail,
        "source": call.source,
        "transport_code": call.transport_code,
    }


def _put_standing_failure_last(attempts: list[Attempt]) -> None:
    """The latest failed call decides, if only calls that are no backup for it were served since."""
    failed = [at for at, one in enumerate(attempts) if one.call.verdict]
    if failed:
        operation, later = attempts[failed[-1]].call.operation, attempts[failed[-1] + 1 :]
        if not any(
            one.call.outcome != "served" or one.call.makes_up_for(operation) for one in later
        ):
            attempts.append(attempts.pop(failed[-1]))


def _unrecovered(attempts: list[Attempt]) -> Attempt | None:
    """The latest failed call after which no other began, as when calls ran side by side."""
    last_start = max((one.call.time for one in attempts), default=0)
    failed = (one for one in reversed(attempts) if one.call.verdict)
    return next((one for one in failed if one.call.time + one.call.duration_s > last_start), None)


def _own_error(work: Work, failed: Row) -> tuple[Row, SpanError]:
    """A framework may leave the exception on a span inside the one that has the status."""
    inside = (span for span in work.spans if span["failed"] and span["kind"] == "internal")
    for span in (*work.answering, *inside):
        if span["failed"] and ((error := error_of(span)).message or error.type):
            return span, error._replace(status=error.status or error_of(failed).status)
    return failed, error_of(failed)


def _id_in(attributes: Attributes, key: str) -> str | None:
    found = name_in(attributes, key)
    return found.lower() if found and _FINDABLE_ID.fullmatch(found) else None
