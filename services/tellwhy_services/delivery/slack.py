"""Alerts in words, through an incoming webhook."""

import html
import json
from collections.abc import Sequence

from tellwhy_services.delivery.http import Endpoint, SinkRequest, SinkResponse
from tellwhy_services.delivery.notices import Notice, Notices, Pace, digest
from tellwhy_services.delivery.sink import Refusals, Sink, SinkError
from tellwhy_services.store.events import WireEvent

_RENEW = "Check the channel, or make a new incoming webhook in Slack and set the sink's url to it."


class SlackSink(Sink):
    batch_size = 10_000

    def __init__(self, endpoint: Endpoint, notices: Notices) -> None:
        self._endpoint = endpoint
        self._notices = notices
        self._pace = Pace()

    def send(self, events: Sequence[WireEvent]) -> Refusals:
        if notices := self._notices.of(events):
            response = self._endpoint.call(SinkRequest(json.dumps(_message(notices)).encode()))
            if not response.is_success:
                raise _failure(response)
            self._pace.note_message()
        return {}

    def pause_s(self) -> float:
        return self._pace.pause_s()

    def probe(self) -> str:
        # A live webhook refuses an empty message with 400, and posts nothing.
        response = self._endpoint.call(SinkRequest(b"{}"))
        if response.status not in (200, 400):
            raise _failure(response)
        return "The incoming webhook answers."

    def close(self) -> None:
        self._endpoint.close()


def _failure(response: SinkResponse) -> SinkError:
    failure = response.error()
    return SinkError(failure.problem, _RENEW) if response.status in (403, 404) else failure


def _message(notices: Sequence[Notice]) -> dict[str, object]:
    listed, rest = digest(notices)
    parts = [(f"{notice.title}. {notice.text}".strip(), notice.link) for notice in listed]
    lines, blocks = [], list[dict[str, object]]()
    for words, link in [*parts, (rest, None)] if rest else parts:
        # Slack finds no markup, mention or link in plain_text.
        text = html.escape(words, quote=False)
        section = {"type": "plain_text", "text": text[:3000], "emoji": False}
        blocks.append({"type": "section", "text": section})
        lines.append(f"{text} {link}" if link else text)
        if link:
            anchor = {"type": "mrkdwn", "text": f"<{link}|Open in tellwhy>"}
            blocks.append({"type": "context", "elements": [anchor]})
    return {
        # What notifications show.
        "text": "\n".join(lines),
        "blocks": blocks,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }
