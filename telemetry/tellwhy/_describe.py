"""Any failure as one safe line."""

from tellwhy._scrubbing import scrub
from tellwhy._text import one_line
from tellwhy._transport import transport_code

__all__ = ["describe_failure", "transport_code"]


def describe_failure(value: object, fallback: str = "Provider error", max_length: int = 100) -> str:
    code = transport_code(value) if isinstance(value, BaseException) else None
    message = str(value) if isinstance(value, BaseException | str) else ""
    tail = f" ({code})" if code else ""
    return one_line(scrub(message or fallback), max_length - len(tail)) + tail
