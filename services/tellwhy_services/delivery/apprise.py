"""Alerts in words through Apprise, which speaks to e-mail, Teams, Discord and many more."""

from collections.abc import Sequence

from apprise import Apprise, NotifyFormat, NotifyType

from tellwhy_services.delivery.notices import Notices, Pace, digest
from tellwhy_services.delivery.sink import Refusals, Sink, SinkError
from tellwhy_services.errors import SetupError
from tellwhy_services.store.events import WireEvent


class AppriseSink(Sink):
    batch_size = 10_000

    def __init__(self, url: str, variable: str, notices: Notices) -> None:
        self._client = Apprise()
        self._variable = variable
        self._notices = notices
        self._pace = Pace()
        # With several, a retry for one would send the others the same message again.
        if not self._client.add(url) or len(self._client) != 1:
            raise SetupError(
                f"{variable} must hold one Apprise URL, such as discord://ID/TOKEN. "
                "Give each further one a sink of its own."
            )

    def send(self, events: Sequence[WireEvent]) -> Refusals:
        if not (notices := self._notices.of(events)):
            return {}
        listed, rest = digest(notices)
        parts = [f"{one.title}. {one.text} {one.link or ''}".strip() for one in listed]
        title = listed[0].title if len(notices) == 1 else f"{len(notices)} alerts from tellwhy"
        is_well = all(one.closing or one.key.startswith("sink") for one in notices)
        if not self._client.notify(
            _without_mentions("\n\n".join([*parts, rest] if rest else parts)),
            _without_mentions(title),
            NotifyType.SUCCESS if is_well else NotifyType.FAILURE,
            NotifyFormat.TEXT,
        ):
            advice = f"Check the URL in {self._variable}. Apprise's own log line has the reason."
            raise SinkError("Apprise could not deliver the message", advice)
        self._pace.note_message()
        return {}

    def pause_s(self) -> float:
        return self._pace.pause_s()

    def probe(self) -> str:
        return "Apprise knows this kind of URL. Only tellwhy sinks test tries it."


def _without_mentions(text: str) -> str:
    """An account's id could be `@everyone`. A zero-width space stops the mention."""
    return text.replace("@", "@\N{ZERO WIDTH SPACE}")
