"""Times and time spans, read and written the same way everywhere."""

import re
from datetime import UTC, datetime, timedelta

_UNIT_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_UNIT = r"w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_PART = rf"(\d{{1,6}}(?:\.\d+)?)\s*({_UNIT})\s*"
_LONGEST = timedelta(days=36_500)


def parse_duration(text: str) -> timedelta:
    """Read `90s`, `15m`, `1h30m` or `7 days`. Raises `ValueError`."""
    spelled = text.strip().lower()
    if spelled != "0" and not re.fullmatch(f"(?:{_PART})+", spelled):
        raise ValueError(f"{text!r} is not a time span. Write it like 90s, 15m, 2h or 7d.")
    seconds_in = {name[0]: seconds for name, seconds in _UNIT_SECONDS.items()}
    total = sum(float(count) * seconds_in[unit[0]] for count, unit in re.findall(_PART, spelled))
    return min(timedelta(seconds=total), _LONGEST)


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
