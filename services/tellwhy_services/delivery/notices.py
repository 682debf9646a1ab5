"""Alerts in words, for the sinks that people read. There is no I/O here."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tellwhy._internal import one_line
from tellwhy_services.advice import summarise
from tellwhy_services.settings.analytics import CLOSING_EVENTS
from tellwhy_services.settings.inspector import InspectorSection
from tellwhy_services.store.events import WireEvent
from tellwhy_services.times import in_words

_MAX_LISTED = 10
_MAX_NAME_LENGTH = 64
_MAX_TEXT_LENGTH = 400
_MAX_PAUSE_S = 30
_REMEMBERED_S = 3600
_TROUBLES = {"errors": "Errors", "slow": "Slow answers", "model_gone": "An unknown model"}
_CHANGES = {"wider": " (now wider)", "worse": " (now worse)", "cause": " (new cause)"}
_WHOSE = {"customer": "the customer's", "operator": "ours", "upstream": "the provider's"}


class Notice(NamedTuple):
    """What people are told of one alert. It has an `opening`, a `closing` or both.

    `key` is the same for every notice of that alert. `position` is its first event's in the batch.
    """

    key: str
    position: int
    opening: WireEvent | None
    closing: WireEvent | None
    title: str
    text: str
    link: str | None


class Notices:
    def __init__(self, inspector: InspectorSection, wanted_events: Collection[str]) -> None:
        self._inspector = inspector
        self._hears_of_incidents = "incident_opened" in wanted_events

    def of(self, events: Sequence[WireEvent]) -> list[Notice]:
        """In order. An alert that opens and closes within the batch is one notice."""
        notices: list[Notice] = []
        open_at: dict[str, int] = {}
        for position, event in enumerate(events):
            subject = event["event"].partition("_")[0]
            if subject != "incident" and event["properties"].get("incident_id"):
                # The incident's own notice counts its accounts and names its connection.
                if self._hears_of_incidents:
                    continue
            notice = self._notice(subject, position, event)
            if (index := open_at.pop(notice.key, None)) is None:
                index = len(notices)
                notices.append(notice)
            else:
                notices[index] = _joined(notices[index], notice)
            if not notice.closing:
                open_at[notice.key] = index
        return notices

    def _notice(self, subject: str, position: int, event: WireEvent) -> Notice:
        facts = _Facts(event)
        name, page = {
            "incident": (facts["incident_id"], ("incidents", facts["incident_id"])),
            "account": (event["account_id"], ("accounts", str(event["account_id"]))),
            "connection": (facts["connection"], ("connections",)),
            # A server that is restarted meanwhile never resolves its alert, so none shares a key.
            "store": (f"{facts['server']} {facts['since']}", ()),
        }.get(subject, (event["id"], ()))
        title, *sentences = _words(event["event"], facts)
        opening, closing = (None, event) if event["event"] in CLOSING_EVENTS else (event, None)
        link = self._inspector.page_url(*page) if page else None
        text = " ".join(filter(None, sentences))
        return Notice(f"{subject} {name}", position, opening, closing, title, text, link)


def digest(notices: Sequence[Notice]) -> tuple[list[Notice], str | None]:
    """Those that fit one message, and a line about the rest. Incidents come before accounts."""
    ranked = sorted(notices, key=lambda one: (one.key.startswith("account"), bool(one.closing)))
    listed = sorted(ranked[:_MAX_LISTED], key=lambda notice: notice.position)
    if not (rest := ranked[_MAX_LISTED:]):
        return listed, None
    over = sum(bool(notice.closing) for notice in rest)
    return listed, (
        f"Not listed: {len(rest) - over} more alerts, and {over} that are over. "
        "To see all: tellwhy dark, and tellwhy incidents"
    )


class Pace:
    """Exponential backoff between messages. Alerts that come in a pause are batched."""

    def __init__(self) -> None:
        self._sent_at: deque[float] = deque(maxlen=16)

    def note_message(self) -> None:
        self._sent_at.append(time.monotonic())

    def pause_s(self) -> float:
        ages = [time.monotonic() - sent_at for sent_at in self._sent_at]
        recent = sum(age < _REMEMBERED_S for age in ages)
        return max(min(2.0 ** (recent - 1), _MAX_PAUSE_S) - ages[-1], 0) if recent else 0


def _joined(earlier: Notice, later: Notice) -> Notice:
    if later.closing:
        text = f"{earlier.text} It is over now: {later.title}."
        return earlier._replace(closing=later.closing, text=text)
    return later._replace(position=earlier.position)


class _Facts:
    """An event's properties as text. One from an older release or another service may lack any."""

    def __init__(self, event: WireEvent) -> None:
        self._values: dict[str, Any] = event["properties"] | {
            "account": event["account_id"],
            "request_id": event["request_id"],
        }

    def __getitem__(self, name: str) -> str:
        return self.text(name, _MAX_NAME_LENGTH) or "unknown"

    def text(self, name: str, max_length: int = _MAX_TEXT_LENGTH) -> str | None:
        value = self._values.get(name)
        return None if value is None else one_line(str(value), max_length)

    def number(self, name: str) -> float | None:
        value = self._values.get(name)
        return value if isinstance(value, int | float) and 0 <= value < 1e12 else None

    def count(self, name: str, noun: str) -> str:
        number = int(self.number(name) or 0)
        return f"{number:,} {noun}{'' if number == 1 else 's'}"

    def since(self) -> str:
        try:
            return f"{datetime.fromisoformat(self['since']).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        except (ValueError, OverflowError):
            return "an unknown time"

    def after(self, name: str) -> str:
        return "" if (seconds := self.number(name)) is None else f", after {in_words(seconds)}"


def _words(name: str, facts: _Facts) -> tuple[str, *tuple[str | None, ...]]:
    """A title, and the sentences that follow it."""
    match name:
        case "incident_opened" | "incident_updated":
            return (
                f"{_incident(facts)}{_CHANGES.get(facts['change'], '')}",
                f"Since {facts.since()}, {_measure(facts)}.",
                _harm(facts, "So far it has"),
                _cause(facts, facts.text("summary"), facts.text("what_to_check")),
                f"To see more: tellwhy incidents show {facts['incident_id']}",
            )
        case "incident_resolved":
            return f"Resolved{facts.after('duration_s')}: {_incident(facts)}", _harm(facts, "It")
        case "account_dark":
            reason, request_id = facts.text("reason"), facts.text("request_id")
            return (
                f"Account {facts['account']} is dark",
                f"It has had {facts.count('failures', 'failed request')} since {facts.since()}, "
                f"with the code {facts['code']}.",
                _cause(facts, reason and summarise(reason, None), facts.text("what_to_check")),
                f"To see why: tellwhy {f'explain {request_id}' if request_id else 'dark'}",
            )
        case "account_recovered":
            account = f"Account {facts['account']}"
            if facts.number("served") == 0:
                title = f"{account} is no longer dark{facts.after('dark_for_s')}"
                return title, "The cause has ended, and it has not called since."
            return (f"{account} works again{facts.after('dark_for_s')}",)
        case "connection_dark":
            return (
                f"Connection {facts['connection']} is dark",
                f"It has served nothing since {facts.since()}.",
                _cause(facts, summarise(None, facts.text("cause")), None),
                "To see why: tellwhy connections",
            )
        case "connection_recovered":
            return (f"Connection {facts['connection']} works again{facts.after('dark_for_s')}",)
        case "store_unavailable":
            return (
                f"tellwhy is blind: the server {facts['server']} cannot write to its store",
                f"Since {facts.since()}, no failure there can raise an alert.",
                "Check the database and its disk. tellwhy doctor tries them.",
            )
        case "store_recovered":
            after = facts.after("blind_for_s")
            return (f"The server {facts['server']} can write to its store again{after}",)
    return "This is a test from tellwhy", "Incidents and dark accounts will be announced here."


def _incident(facts: _Facts) -> str:
    model = f"{facts['model']} on " if facts.text("model") else ""
    return f"{_TROUBLES.get(facts['kind'], 'Trouble')} from {model}connection {facts['connection']}"


def _measure(facts: _Facts) -> str:
    now, usual = facts.number("first_output_s"), facts.number("usual_first_output_s")
    if now and usual:
        return f"the first output takes {now:.1f} s, where {usual:.1f} s is usual"
    share, usual = facts.number("share") or 0, facts.number("usual_share")
    verb = "are slow" if facts["kind"] == "slow" else "fail"
    against = "" if usual is None else f", where {usual:.1%} is usual"
    return f"{share:.0%} of calls {verb}{against}"


def _harm(facts: _Facts, subject: str) -> str:
    harmed = f"{subject} harmed {facts.count('requests', 'request')}"
    harmed += f" and {facts.count('accounts', 'account')}."
    if not facts.number("covered"):
        return harmed
    return f"{harmed} Retries and backups made up for {facts.count('covered', 'failed call')}."


def _cause(facts: _Facts, summary: str | None, advice: str | None) -> str:
    whose = _WHOSE.get(facts["fault"])
    sentences = [
        summary and f"{summary.rstrip('.')}.",
        whose and f"The fault is {whose}.",
        advice and advice.replace("`", ""),
    ]
    return " ".join(filter(None, sentences))
