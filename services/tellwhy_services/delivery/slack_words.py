"""Any number of alerts as one short Slack message."""

import html
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from tellwhy._internal import one_line
from tellwhy_services.store.events import WireEvent
from tellwhy_services.times import in_words

_MAX_LINES = 10
_LONGEST_VALUE = 64
# What needs someone comes first, and a connection before the accounts that it darkens.
_SUMMARIES = {
    "connection_dark": "connections dark",
    "account_dark": "accounts dark",
    "connection_recovered": "connections recovered",
    "account_recovered": "accounts recovered",
}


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
        return "unknown" if value is None else one_line(str(value), _LONGEST_VALUE)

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
