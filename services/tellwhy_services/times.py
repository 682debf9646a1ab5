"""Times and time spans, read and written the same way everywhere."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from typing import Literal, NamedTuple

_UNIT_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_UNIT = r"w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_PART = rf"(\d{{1,6}}(?:\.\d+)?)\s*({_UNIT})\s*"
_DAY_S = _UNIT_SECONDS["day"]
_MAX_SPAN = timedelta(days=36_500)
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def parse_duration(text: str) -> timedelta:
    """Read `90s`, `15m`, `1h30m` or `7 days`. Raises `ValueError`."""
    spelled = text.strip().lower()
    if spelled != "0" and not re.fullmatch(f"(?:{_PART})+", spelled):
        raise ValueError(f"{text!r} is not a time span. Write it like 90s, 15m, 2h or 7d.")
    seconds_in = {name[0]: seconds for name, seconds in _UNIT_SECONDS.items()}
    total = sum(float(count) * seconds_in[unit[0]] for count, unit in re.findall(_PART, spelled))
    return min(timedelta(seconds=total), _MAX_SPAN)


def parse_range(
    since: str | None, until: str | None, now: float
) -> tuple[float | None, float | None]:
    """Each end is `2h`, `10:00`, `yesterday`, a date or RFC 3339, in UTC unless it has a zone.

    A time of day is the latest such time before `now`. As `until`, it is the first one after a
    `since` on the calendar, and a day is included whole. Raises `ValueError`.
    """
    start, end = (_parse(text, now) if text else None for text in (since, until))
    if end is None:
        return start and start.timestamp, None
    until_s = end.timestamp
    if end.form == "day":
        until_s += _DAY_S
    elif end.form == "clock" and start and start.form != "ago":
        until_s = start.timestamp + (until_s - start.timestamp) % _DAY_S
    return start and start.timestamp, until_s


class _Parsed(NamedTuple):
    timestamp: float
    form: Literal["ago", "clock", "day", "moment"]


def _parse(text: str, now: float) -> _Parsed:
    spelled = re.sub(r"\s*(?:UTC|GMT)$", "", " ".join(text.upper().split()))
    with suppress(ValueError):
        span = "0" if spelled == "NOW" else spelled.removesuffix(" AGO")
        return _Parsed(now - parse_duration(span).total_seconds(), "ago")
    with suppress(ValueError, OverflowError):
        if 0 <= (found := _on_calendar(spelled, now)).timestamp < _LAST_MOMENT:
            return found
    raise ValueError(
        f"{text!r} is not a time or a time span. "
        "Write it like 2h, yesterday, 10:00 or 2026-03-01 09:30."
    )


def _on_calendar(text: str, now: float) -> _Parsed:
    text = re.sub(r"(?<![\d:+-])(\d:\d\d)", r"0\1", text)
    for word, moment in (("TODAY", now), ("YESTERDAY", now - _DAY_S)):
        text = re.sub(rf"^{word}(?: AT)?\b", iso(moment)[:10], text)
    if re.match(r"\d\d:", text):
        clock = time.fromisoformat(text)
        zone = clock.tzinfo or UTC
        moment = datetime.combine(datetime.fromtimestamp(now, zone), clock, zone).timestamp()
        return _Parsed(moment - _DAY_S if moment > now else moment, "clock")
    # The form in a reply to a customer: "1 March 2026 at 09:30".
    if written := re.fullmatch(r"(\d\d? [A-Z]+ \d{4})(?: AT)?( .+)?", text):
        day = datetime.strptime(written[1], "%d %B %Y").replace(tzinfo=UTC)
        text = f"{day:%Y-%m-%d}{written[2] or ''}"
    return _Parsed(from_iso(text), "moment" if re.search("[ T]", text) else "day")


def iso(timestamp: float) -> str:
    """Unix seconds as RFC 3339 in UTC, the form of every time in our JSON."""
    moment = datetime.fromtimestamp(timestamp, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def from_iso(text: str) -> float:
    """Unix seconds. A time without a zone is in UTC. Raises `ValueError`."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def in_words(seconds: float) -> str:
    """A span in its largest whole unit: `3 hours`."""
    for name, size in _UNIT_SECONDS.items():
        if (count := int(seconds // size)) >= 1 and name != "week":
            return f"{count} {name}{'' if count == 1 else 's'}"
    return "under a second"
