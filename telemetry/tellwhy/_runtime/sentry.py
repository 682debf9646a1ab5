"""Sentry, where the host uses it. It is never imported here."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def capture(crash: Exception) -> None:
    """A crash that becomes the envelope never reaches Sentry's own middleware.

    Where its integration has seen the exception already, Sentry drops the duplicate.
    """
    if sentry_sdk := sys.modules.get("sentry_sdk"):
        sentry_sdk.capture_exception(crash)


@contextmanager
def without_events() -> Iterator[None]:
    """Its logging integrations would make a second event of a crash's log line."""
    if not (new_scope := getattr(sys.modules.get("sentry_sdk"), "new_scope", None)):
        yield
        return
    with new_scope() as scope:
        scope.add_event_processor(lambda event, hint: None)
        yield
