"""Dark accounts and connections, announced in words through an incoming webhook."""

import html
import json
import time
from collections import Counter, deque
from collections.abc import Sequence
from datetime import UTC, datetime

from tellwhy._internal import one_line
from tellwhy_services.delivery.http import Endpoint, SinkRequest, SinkResponse
from tellwhy_services.delivery.sinks import Sink, SinkError
from tellwhy_services.store.events import WireEvent
from tellwhy_services.times import in_words

_MAX_PAUSE_S = 300
_REMEMBERED_S = 3600
_RENEW = "Check the channel, or make a new incoming webhook in Slack and set the sink's url to it."
_MAX_LINES = 10
_MAX_VALUE_LENGTH = 64
# What needs someone comes first, and a connection before the accounts that it darkens.
_SUMMARIES = {
    "connection_dark": "connections dark",
    "account_dark": "accounts dark",
    "connection_recovered": "connections recovered",
    "account_recovered": "accounts recovered",
}


class SlackSink(Sink):
    """The pause doubles with each recent message, and what comes meanwhile shares the next one."""

    batch_size = 10_000

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sent_at: deque[float] = deque(maxlen=16)

    def send(self, events: Sequence[WireEvent]) -> None:
        response = self._endpoint.call(SinkRequest(json.dumps(message(events)).encode()))
        if not 200 <= response.status < 300:
            raise _refusal(response)
        self._sent_at.append(time.monotonic())

    def pause_s(self) -> float:
        recent = sum(time.monotonic() - sent_at < _REMEMBERED_S for sent_at in self._sent_at)
        return min(2.0 ** (recent - 1), _MAX_PAUSE_S)

    def probe(self) -> str:
        # A live webhook refuses an empty message with 400, and posts nothing.
        response = self._endpoint.call(SinkRequest(b"{}"))
        if response.status not in (200, 400):
            raise _refusal(response)
        return "The incoming webhook answers."

    def close(self) -> None:
        self._endpoint.close()


def _refusal(response: SinkResponse) -> SinkError:
    failure = response.refusal()
    return SinkError(failure.problem, _RENEW) if response.status in (403, 404) else failure


def message(events: Sequence[WireEvent]) -> dict[str, object]:
    """Each account and connection appears once, in its latest state."""
    latest = {_subject(event): event for event in events}
    order = {name: rank for rank, name in enumerate(_SUMMARIES)}
    ranked = sorted(latest.values(), key=lambda event: order.get(event["event"], len(order)))
    lines = [html.escape(_line(event), quote=False) for event in ranked[:_MAX_LINES]]
    if rest := Counter(event["event"] for event in ranked[_MAX_LINES:]):
        counts = (f"{_SUMMARIES.get(name, 'others')}: {count}" for name, count in rest.items())
        lines.append(f"Not listed: {', '.join(counts)}. To see all: tellwhy dark")
    # Slack finds no markup, mention or link in plain_text. `text` is what notifications show.
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": line, "emoji": False}}
        for line in lines
    ]
    return {
        "text": "\n".join(lines),
        "blocks": blocks,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _subject(event: WireEvent) -> tuple[str, str]:
    kind = event["event"].partition("_")[0]
    return kind, str(event["account_id"] or event["properties"].get("connection"))


def _line(event: WireEvent) -> str:
    # An event that another service sent under one of our names may lack a property.
    facts = {**event["properties"], "account": event["account_id"], "id": event["request_id"]}

    def shown(name: str) -> str:
        value = facts.get(name)
        return "unknown" if value is None else one_line(str(value), _MAX_VALUE_LENGTH)

    why = f"tellwhy explain {shown('id')}" if facts["id"] else None
    match event["event"]:
        case "account_dark":
            return (
                f"Account {shown('account')} is dark: {shown('failures')} failed requests and no "
                f"success since {_when(facts.get('since'))}. The last got {shown('code')}. "
                f"To see why: {why or 'tellwhy dark'}"
            )
        case "connection_dark":
            return (
                f"Connection {shown('connection')} is dark: no success since "
                f"{_when(facts.get('since'))}. The cause is {shown('cause')}. "
                f"To see why: {why or 'tellwhy connections'}"
            )
        case "account_recovered":
            return f"Account {shown('account')} works again{_after(facts.get('dark_for_s'))}."
        case "connection_recovered":
            return f"Connection {shown('connection')} works again{_after(facts.get('dark_for_s'))}."
    return "This is a test from tellwhy. Dark accounts and connections will be announced here."


def _when(value: object) -> str:
    try:
        return f"{datetime.fromisoformat(str(value)).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    except (ValueError, OverflowError):
        return "an unknown time"


def _after(seconds: object) -> str:
    return f", after {in_words(seconds)}" if isinstance(seconds, int | float) else ""
