"""Times, sizes and facts in the words that the terminal and the pages share."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from tellwhy import Code
from tellwhy._internal import attributes as names
from tellwhy_services.queries.views import (
    GUESSED,
    Matches,
    Outcome,
    RequestSummary,
    Span,
    Story,
)
from tellwhy_services.times import in_words

CLIENT_TIMEOUT = (
    "A timeout is raised by the caller's own client when it stops waiting, so it holds no request "
    "id. The gateway records such a request as cancelled."
)
_FAULT_IN_WORDS = {
    "customer": "the customer's: their allowance, key, plan or request.",
    "operator": "ours: the customer can do nothing about it.",
    "upstream": "the upstream's, or the way to it: not the customer's.",
}


def date_and_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def time_of_day(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%H:%M:%S.%f}"[:-3]


def ago(timestamp: float, now: float) -> str:
    return "just now" if now - timestamp < 1 else f"{in_words(now - timestamp)} ago"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return (
        f"{seconds:.{2 if round(seconds, 2) < 10 else 1}f} s"
        if seconds < 120
        else in_words(seconds)
    )


def length_of_time(seconds: float) -> str:
    """In its two largest units, `1 hour 10 minutes`, with seconds only below ten minutes."""
    seconds = seconds if seconds < 600 else seconds // 60 * 60
    larger = next((size for size in (86_400, 3600, 60) if seconds >= size), None)
    smaller = {86_400: 3600, 3600: 60, 60: 1}.get(larger or 0)
    if larger and smaller and seconds % larger >= smaller:
        return f"{in_words(seconds)} {in_words(seconds % larger)}"
    return in_words(seconds)


def dollars(amount: float | None) -> str | None:
    """`$30` or `$2.33`."""
    return None if amount is None else f"${amount:,.2f}".removesuffix(".00")


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.{1 if 0 < share < 0.1 else 0}%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span_result(span: Span) -> str:
    """Its HTTP status and its error, such as `402 allowance_exhausted`."""
    get = span.attributes.get
    status = get("http.response.status_code") or get("http.status_code")
    error = get(names.ERROR_CODE) or get(names.ERROR_TYPE)
    if span_outcome(span) == "cancelled":
        error = "cancelled"
    elif span.failed and not (status or error):
        error = "error"
    return " ".join(dict.fromkeys(str(part)[:40] for part in (status, error) if part))


def span_outcome(span: Span) -> Outcome:
    if span.attributes.get(names.CANCELLED):
        return "cancelled"
    return "failed" if span.failed else "succeeded"


def span_place(span: Span) -> str:
    """Its service and, for a call upstream, the connection: one request may try several."""
    connection = span.attributes.get(names.CONNECTION) if span.kind == "client" else None
    return " ".join(filter(None, (span.service, connection and f"to {str(connection)[:60]}")))


def statuses(story: Story) -> str | None:
    """For a failure: a stream, or a service that caught the error, may still have answered 200."""
    if story.outcome != "failed" or not story.status:
        return None
    if story.status >= 400 and story.upstream_status in (None, story.status):
        return None
    sent = f"{story.status} went out{', although the work failed' if story.status < 400 else ''}."
    return (
        f"{sent} The provider answered {story.upstream_status}." if story.upstream_status else sent
    )


def was_sentence_sent(story: Story) -> bool:
    """True only where that is certain. A job answers nobody."""
    if story.verdict_from == "gateway":
        return True
    has_status_of_code = any(story.code == code and story.status == code.status for code in Code)
    return has_status_of_code and any(
        names.ERROR_SENTENCE in span.attributes and names.ERROR_CAUGHT not in span.attributes
        for span in story.spans
        if span.kind == "server"
    )


def callers_key(story: Story) -> str | None:
    return f"{story.key_name} ({story.key_id})" if story.key_name else story.key_id


def result(request: Story | RequestSummary) -> str:
    """Its code, or else `ok`, `cancelled` or `failed`."""
    return request.code or ("ok" if request.outcome == "succeeded" else request.outcome)


def about_attempts(story: Story) -> tuple[str | None, str | None]:
    """A title, if there is anything to tell, and what is not certain."""
    if len(story.attempts) > 1 and story.attempts_proven:
        return "Attempts of this call", None
    if len(story.attempts) > 1:
        return "Possible attempts of this call", (
            "These requests are alike, and follow each other as retries do. "
            "Nothing proves that they are one call."
        )
    if story.attempts and story.attempts[0].number > 1:
        return "This request is a retry", (
            "The caller's SDK says so. Its earlier attempts are not stored, or cannot be told "
            "apart from other calls of the account."
        )
    return None, None


def about_same_id(story: Story) -> str | None:
    """A queued job has the id of its request. Between accounts, a shared id is a collision."""
    if not story.same_id:
        return None
    if len({story.account_id, *(one.account_id for one in story.same_id)} - {None}) > 1:
        return "Another account used the same id. Check the account and the time of each request."
    latest = story.same_id[0]
    is_later = latest.time > story.time
    ended = {"failed": f"failed: {latest.summary}", "cancelled": "was cancelled"}
    how = ended.get(latest.outcome, "succeeded") if is_later else "is this one"
    return f"More work ran under this id, such as a queued job or a retry. The latest {how}."


def true_cause(story: Story) -> str | None:
    """The names under which the cause can be searched for, such as `quota, key_cap`."""
    return ", ".join(filter(None, (story.cause, story.reason, story.transport_code))) or None


def guess(story: Story) -> str | None:
    """The warning for a cause that is not certain."""
    if story.basis not in GUESSED:
        return None
    if story.basis == "conflict":
        return (
            "This is a guess, because the upstream's status and words point to different causes. "
            "Read the detail before you blame anyone."
        )
    status = f"status {story.upstream_status}" if story.upstream_status else "status"
    return (
        f"This is a guess from the {status} alone, because no rule knows the upstream's words. "
        "Read the detail before you blame anyone."
    )


def whose_fault(fault: str | None, is_guess: bool = False) -> str | None:
    if not (words := _FAULT_IN_WORDS.get(fault or "")):
        return None
    return f"Probably {words}" if is_guess else words[0].upper() + words[1:]


def whose_key(story: Story) -> str:
    if story.forwarded_key:
        return "the caller's forwarded key"
    return "the account's own key" if story.own_key else "the shared key"


def source(story: Story) -> str | None:
    if story.verdict_from == "gateway":
        return None
    sender = f" of {story.service}" if story.service else ""
    return f"The spans and logs{sender}. Our gateway has no record of this request."


def tokens(story: Story) -> str | None:
    counts = {"in": story.input_tokens, "out": story.output_tokens}
    return ", ".join(f"{n:,} {way}" for way, n in counts.items() if n is not None) or None


def properties(values: Mapping[str, object]) -> list[tuple[str, str]]:
    """Names and values in words: `dark_for_s` of 83.076 is `dark for`, `1 minute 23 seconds`."""
    return [_property(*pair) for pair in values.items() if pair[1] is not None]


def _property(name: str, value: object) -> tuple[str, str]:
    """Another service's event may hold any type under any name."""
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if isinstance(value, bool):
        shown = "yes" if value else "no"
    elif isinstance(value, int | float) and 0 <= value < 1e15:
        if name.endswith("_s"):
            name, shown = (
                name.removesuffix("_s"),
                (length_of_time if value >= 60 else duration)(value),
            )
        elif name.endswith("share"):
            shown = percent(value)
        elif name.endswith("_usd"):
            name, shown = name.removesuffix("_usd"), dollars(value) or ""
    elif isinstance(value, list) and all(isinstance(one, str) for one in value):
        shown = ", ".join(value)
    elif isinstance(value, str):
        with suppress(ValueError, OverflowError):
            if (moment := datetime.fromisoformat(value)).tzinfo:
                shown = date_and_time(moment.astimezone(UTC).timestamp())
    return name.replace("_", " "), shown


def not_found(found: Story | Matches) -> str | None:
    ids = found.not_found
    return f"No stored request has the id {' or '.join(ids)}." if ids else None


def reach(matches: Matches, now: float) -> str:
    if matches.oldest is None:
        return "The store holds no requests yet."
    return f"The store reaches back to {date_and_time(matches.oldest)}, {ago(matches.oldest, now)}."


def reply_to_customer(story: Story) -> str | None:
    """Made only of the sentence and of what the customer did, never of the `detail`."""
    found = f"We found your request of {_moment(story.time)}."
    if story.outcome == "cancelled":
        paragraphs = [
            f"{found} Your client closed the connection after {duration(story.duration_s or 0)}, "
            f"before we had finished answering. (req {story.request_id})"
        ]
    elif story.sentence:
        paragraphs = [f"{found} This is why it failed:", story.sentence]
    else:
        return None
    if story.served_again_at:
        paragraphs.append(
            f"Your account has had a successful request since, on {_moment(story.served_again_at)}."
        )
    return "\n\n".join(paragraphs)


def _moment(timestamp: float) -> str:
    moment = datetime.fromtimestamp(timestamp, UTC)
    return f"{moment.day} {moment:%B %Y at %H:%M} UTC"
