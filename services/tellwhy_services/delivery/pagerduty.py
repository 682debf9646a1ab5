"""PagerDuty's Events API v2. An alert is triggered, updated and resolved under one key."""

import json
import time
from collections.abc import Iterator, Sequence

from tellwhy_services.delivery.http import Endpoint, SinkRequest
from tellwhy_services.delivery.notices import Notice, Notices
from tellwhy_services.delivery.sink import Refusals, Sink, SinkError
from tellwhy_services.store.events import PAGE_SIZE, WireEvent
from tellwhy_services.times import from_iso

EVENTS_API = "https://events.pagerduty.com/v2/enqueue"
# A new sink starts at the oldest stored event, and must not page anyone for last month.
_PAGES_FOR_S = 3600
_MAX_KEY_LENGTH = 255
_MAX_SUMMARY_LENGTH = 1024
_SEVERITIES = {"account_dark": "error", "sink_test": "info"}


class PagerDutySink(Sink):
    batch_size = 20 * PAGE_SIZE

    def __init__(self, endpoint: Endpoint, routing_key: str, notices: Notices) -> None:
        self._endpoint = endpoint
        self._routing_key = routing_key
        self._notices = notices

    def send(self, events: Sequence[WireEvent]) -> Refusals:
        for notice in self._notices.of(events):
            try:
                for action in _actions(notice):
                    self._post(notice, action)
            except SinkError as failure:
                failure.delivered = notice.position
                raise
        return {}

    def probe(self) -> str:
        return f"{self._endpoint.probe()} Only tellwhy sinks test tries the key."

    def close(self) -> None:
        self._endpoint.close()

    def _post(self, notice: Notice, action: dict[str, object]) -> None:
        key = f"tellwhy {notice.key}"[:_MAX_KEY_LENGTH]
        body = {"routing_key": self._routing_key, "dedup_key": key, **action}
        response = self._endpoint.call(SinkRequest(json.dumps(body).encode()))
        if response.status == 400:
            advice = "Check that secret_env holds the key of an Events API v2 integration."
            raise SinkError(response.error().problem, advice)
        if not response.is_success:
            raise response.error()


def _actions(notice: Notice) -> Iterator[dict[str, object]]:
    opening, closing = notice.opening, notice.closing
    if opening and closing and time.time() - from_iso(closing["time"]) > _PAGES_FOR_S:
        return
    if opening:
        payload = {
            "summary": f"{notice.title}. {notice.text}"[:_MAX_SUMMARY_LENGTH],
            "source": "tellwhy",
            "severity": _SEVERITIES.get(opening["event"], "critical"),
            "timestamp": opening["time"],
            "class": opening["event"],
            "custom_details": opening["properties"],
        }
        links = [{"href": notice.link, "text": "Open in tellwhy"}] if notice.link else []
        yield {"event_action": "trigger", "payload": payload, "links": links}
    if closing or (opening and opening["event"] == "sink_test"):
        yield {"event_action": "resolve"}
