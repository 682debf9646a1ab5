"""Dark accounts and connections, announced through an incoming webhook."""

import json
import time
from collections import deque
from collections.abc import Sequence

from tellwhy_services.delivery.endpoint import Answer, Call, Endpoint
from tellwhy_services.delivery.sink import Sink, SinkFault
from tellwhy_services.delivery.slack_words import message
from tellwhy_services.store.events import WireEvent

_LONGEST_PAUSE_S = 300
_REMEMBERED_S = 3600
_RENEW = "Check the channel, or make a new incoming webhook in Slack and set the sink's url to it."


class SlackSink(Sink):
    """The pause doubles with each recent message, and what comes meanwhile shares the next one."""

    batch_size = 10_000

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sent_at: deque[float] = deque(maxlen=16)

    def send(self, events: Sequence[WireEvent]) -> None:
        answer = self._endpoint.call(Call(json.dumps(message(events)).encode()))
        if not 200 <= answer.status < 300:
            raise _refusal(answer)
        self._sent_at.append(time.monotonic())

    def pause_s(self) -> float:
        recent = sum(time.monotonic() - sent_at < _REMEMBERED_S for sent_at in self._sent_at)
        return min(2.0 ** (recent - 1), _LONGEST_PAUSE_S)

    def probe(self) -> str:
        # A live webhook refuses an empty message with 400, and posts nothing.
        answer = self._endpoint.call(Call(b"{}"))
        if answer.status not in (200, 400):
            raise _refusal(answer)
        return "The incoming webhook answers."

    def close(self) -> None:
        self._endpoint.close()


def _refusal(answer: Answer) -> SinkFault:
    fault = answer.refusal()
    return SinkFault(fault.problem, _RENEW) if answer.status in (403, 404) else fault
