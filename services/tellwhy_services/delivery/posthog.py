"""PostHog, through its own client. The client only sends: waiting and retrying are ours."""

import json
from collections.abc import Sequence
from datetime import datetime

from posthog import Posthog
from posthog.capture_send import CaptureError

from tellwhy_services.delivery.http import (
    REFUSING_STATUSES,
    Endpoint,
    error_of,
    no_answer,
    refusal_of,
)
from tellwhy_services.delivery.sink import REFUSED_ADVICE, TIMEOUT_S, Refusals, Sink, SinkError
from tellwhy_services.store.events import WireEvent

# For events that belong to no account, such as a connection's.
_NO_ACCOUNT = "tellwhy"
# The client drops an event of about 900 KB, and tells only its log.
_MAX_EVENT_BYTES = 800_000


class PostHogSink(Sink):
    batch_size = 100

    def __init__(self, host: str, token: str) -> None:
        self._host = host
        self._errors: list[tuple[Exception, list[str]]] = []
        self._client = Posthog(
            token,
            host,
            on_error=lambda error, batch: self._errors.append(
                (error, [it["uuid"] for it in batch])
            ),
            flush_at=self.batch_size,
            max_retries=0,
            timeout=TIMEOUT_S,
            enable_exception_autocapture=False,
            enable_local_evaluation=False,
        )

    def send(self, events: Sequence[WireEvent]) -> Refusals:
        self._errors.clear()
        too_large = SinkError("PostHog's client does not take so large an event", REFUSED_ADVICE)
        refusals = {event["id"]: too_large for event in events if not self._queue(event)}
        self._client.flush(timeout_seconds=None)
        for error, ids in self._errors:
            refusals |= _refusals(error, ids)
        return refusals

    def probe(self) -> str:
        endpoint = Endpoint(self._host)
        try:
            return f"{endpoint.probe()} Only tellwhy sinks test tries the token."
        finally:
            endpoint.close()

    def close(self) -> None:
        self._client.shutdown()

    def _queue(self, event: WireEvent) -> bool:
        if len(json.dumps(event)) > _MAX_EVENT_BYTES:
            return False
        # PostHog obeys names that start with $, such as $set.
        own = {name: value for name, value in event["properties"].items() if name[:1] != "$"}
        queued_id = self._client.capture(
            event["event"],
            distinct_id=event["account_id"] or _NO_ACCOUNT,
            properties=own | {"$process_person_profile": False},
            timestamp=datetime.fromisoformat(event["time"]),
            uuid=event["id"],
        )
        return queued_id is not None


def _refusals(error: Exception, ids: Sequence[str]) -> Refusals:
    """Raises unless PostHog has said of each event that it kept it or dropped it."""
    if not isinstance(error, CaptureError) or not error.status:
        raise no_answer(error.__cause__ or error)
    status, results = int(error.status), error.event_results
    if status in REFUSING_STATUSES:
        return dict.fromkeys(ids, refusal_of(status, str(error.message)))
    if not (verdicts := error.verdict_summary()):
        raise error_of(status, str(error.message), error.retry_after)
    problem = f"PostHog did not keep every event: {verdicts}"
    advice = "Check the project's billing limits and ingestion warnings."
    if any(one not in results or results[one].result == "retry" for one in ids):
        raise SinkError(problem, advice)
    dropped = SinkError(problem, f"{advice} {REFUSED_ADVICE}")
    return {one: dropped for one in ids if results[one].result == "drop"}
