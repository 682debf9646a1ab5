"""PostHog, through its own client. The client only sends: waiting and retrying are ours."""

import json
from collections.abc import Sequence
from datetime import datetime

from posthog import Posthog
from posthog.capture_send import CaptureError

from tellwhy_services.delivery.http import SKIP, Endpoint, no_answer, refusal
from tellwhy_services.delivery.sinks import TIMEOUT_S, Sink, SinkError
from tellwhy_services.store.events import WireEvent

# For events that belong to no account, such as a connection's.
_NO_ACCOUNT = "tellwhy"
# The client drops an event of about 900 KB, and tells only its log.
_MAX_EVENT_BYTES = 800_000


class PostHogSink(Sink):
    batch_size = 100

    def __init__(self, host: str, token: str) -> None:
        self._host = host
        self._errors: list[Exception] = []
        self._client = Posthog(
            token,
            host,
            on_error=lambda error, _: self._errors.append(error),
            flush_at=self.batch_size,
            max_retries=0,
            timeout=TIMEOUT_S,
            enable_exception_autocapture=False,
            enable_local_evaluation=False,
        )

    def send(self, events: Sequence[WireEvent]) -> None:
        self._errors.clear()
        queued = next((n for n, event in enumerate(events) if not self._queue(event)), len(events))
        self._client.flush(timeout_seconds=None)
        if self._errors:
            failure = _sink_error(self._errors[0])
            failure.delivered = _accepted(self._errors, events[:queued])
            raise failure
        if queued < len(events):
            problem = f"PostHog's client does not take the event {events[queued]['id']}"
            failure = SinkError(problem, f"It may be too large. {SKIP}")
            failure.delivered = queued
            raise failure

    def probe(self) -> str:
        endpoint = Endpoint(self._host)
        try:
            return f"{endpoint.probe()} Only `tellwhy sinks test` tries the token."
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


def _sink_error(error: Exception) -> SinkError:
    if not isinstance(error, CaptureError) or not error.status:
        return no_answer(error.__cause__ or error)
    if verdicts := error.verdict_summary():
        advice = f"Check the project's billing limits and ingestion warnings. {SKIP}"
        return SinkError(f"PostHog did not keep every event: {verdicts}", advice)
    return refusal(int(error.status), str(error.message), error.retry_after)


def _accepted(errors: Sequence[Exception], events: Sequence[WireEvent]) -> int:
    """How many events, from the first on, PostHog is known to have kept."""
    results = errors[0].event_results if isinstance(errors[0], CaptureError) else {}
    kept = {uuid for uuid, found in results.items() if found.result in ("ok", "warning")}
    return next((n for n, event in enumerate(events) if event["id"] not in kept), 0)
