"""Times, sizes and facts in the words that the terminal and the pages share."""

from datetime import UTC, datetime

from tellwhy._internal import attributes as names
from tellwhy_services.queries.views import Matches, Span, Story
from tellwhy_services.times import in_words


def date_and_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def time_of_day(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%H:%M:%S.%f}"[:-3]


def ago(timestamp: float, now: float) -> str:
    return "just now" if now - timestamp < 1 else f"{in_words(now - timestamp)} ago"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.{2 if seconds < 10 else 1}f} s" if seconds < 120 else in_words(seconds)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span_result(span: Span) -> str:
    """Its HTTP status and its error, such as `402 allowance_exhausted`."""
    get = span.attributes.get
    status = get("http.response.status_code") or get("http.status_code")
    error = (
        get(names.ERROR_CODE) or get(names.ERROR_TYPE) or (span.failed and not status and "error")
    )
    return " ".join(dict.fromkeys(str(part)[:40] for part in (status, error) if part))


def true_cause(story: Story) -> str | None:
    """The names under which the cause can be searched for, such as `quota, key_cap`."""
    return ", ".join(filter(None, (story.cause, story.reason, story.transport_code))) or None


def tokens(story: Story) -> str | None:
    counts = {"in": story.input_tokens, "out": story.output_tokens}
    return ", ".join(f"{n:,} {way}" for way, n in counts.items() if n is not None) or None


def reach(matches: Matches, now: float) -> str:
    if matches.oldest is None:
        return "The store holds no requests yet."
    return f"The store reaches back to {date_and_time(matches.oldest)}, {ago(matches.oldest, now)}."


FAULT_IN_WORDS = {
    "customer": "The customer's: their allowance, key, plan or request.",
    "operator": "Ours: the customer can do nothing about it.",
    "upstream": "The upstream's, or the way to it: not the customer's.",
}


def reply_to_customer(sentence: str, failed_at: float, served_again_at: float | None) -> str:
    """Made only of what the customer was already told, so it can hold no upstream detail."""
    paragraphs = [
        f"We found your request of {_moment(failed_at)}. This is why it failed:",
        sentence,
    ]
    if served_again_at:
        paragraphs.append(
            f"Your account has had a successful request since, on {_moment(served_again_at)}."
        )
    return "\n\n".join(paragraphs)


def _moment(timestamp: float) -> str:
    moment = datetime.fromtimestamp(timestamp, UTC)
    return f"{moment.day} {moment:%B %Y at %H:%M} UTC"
