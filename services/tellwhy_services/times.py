"""Times and time spans, read and written the same way everywhere."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

_UNIT_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_UNIT = r"w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_PART = rf"(\d{{1,6}}(?:\.\d+)?)\s*({_UNIT})\s*"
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


def parse_time(text: str, now: float, day_of: float | None = None) -> float:
    """Read `2h`, `10:00`, `2026-12-26 10:00:00 UTC` or RFC 3339. Raises `ValueError`.

    A time without a zone is in UTC. One without a date is on the day of `day_of`, or else it is
    the latest such time before `now`.
    """
    spelled = re.sub(r"\s*(?:UTC|GMT)$", "", " ".join(text.upper().split()))
    if spelled == "NOW":
        return now
    with suppress(ValueError):
        return now - parse_duration(spelled.removesuffix(" AGO")).total_seconds()
    with suppress(ValueError, OverflowError):
        if 0 <= (moment := _on_calendar(spelled, now, day_of)) < _LAST_MOMENT:
            return moment
    raise ValueError(
        f"{text!r} is not a time or a time span. Write it like 2h, 10:00 or 2026-03-01 09:30."
    )


def parse_range(
    since: str | None, until: str | None, now: float
) -> tuple[float | None, float | None]:
    """`10:00` to `10:30` is half an hour, even at a quarter past ten. Raises `ValueError`."""
    start = parse_time(since, now) if since else None
    on_calendar = since and re.search(r"[:-]", since)
    return start, parse_time(until, now, start if on_calendar else None) if until else None


def _on_calendar(text: str, now: float, day_of: float | None) -> float:
    text = re.sub(r"(?<![\d:+-])(\d:\d\d)", r"0\1", text)
    if not re.match(r"\d\d:", text):
        with suppress(ValueError):
            return from_iso(text)
        # As the reply to a customer has it.
        return datetime.strptime(text, "%d %B %Y AT %H:%M").replace(tzinfo=UTC).timestamp()
    clock = time.fromisoformat(text)
    zone = clock.tzinfo or UTC
    day = datetime.fromtimestamp(now if day_of is None else day_of, zone)
    moment = datetime.combine(day, clock, zone).timestamp()
    return moment - _UNIT_SECONDS["day"] if day_of is None and moment > now else moment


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
