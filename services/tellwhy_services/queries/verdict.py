"""A request's record in plain words: what happened, whose fault it is, and what to reply."""

from datetime import UTC, datetime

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
