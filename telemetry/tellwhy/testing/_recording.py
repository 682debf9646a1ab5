"""Spans, logs and events kept in memory, as a backend would have got them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tellwhy._runtime.state import RUNTIME
from tellwhy._scrubbing import find_secrets
from tellwhy._scrubbing.known import MIN_LENGTH
from tellwhy._scrubbing.text import holds_any

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan


@dataclass
class Recording:
    """Scrubbed, oldest first. Logs and events are the dictionaries that sinks get."""

    spans: "list[ReadableSpan]" = field(default_factory=list)
    logs: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)

    def assert_no_secrets(self, *secrets: str) -> None:
        """Fail if a record holds one of these, even encoded or cut short, or any known credential.

        The message says where, and never what. An empty recording fails, as it proves nothing.
        """
        __tracebackhide__ = True
        if any(len(secret.strip()) < MIN_LENGTH for secret in secrets):
            raise ValueError(f"A secret under {MIN_LENGTH} characters cannot be told from a word.")
        if not (self.spans or self.logs or self.events):
            raise AssertionError("Nothing was recorded, so nothing was checked.")
        places = [
            place for place, text in self._texts() if holds_any(text, secrets) or find_secrets(text)
        ]
        if places:
            raise AssertionError(f"A secret was recorded in {', '.join(places)}.")

    def _texts(self) -> Iterator[tuple[str, str]]:
        spans = [json.loads(span.to_json()) for span in self.spans]
        for signal, records in (("spans", spans), ("logs", self.logs), ("events", self.events)):
            for index, record in enumerate(records):
                yield f"{signal}[{index}]", json.dumps(record, ensure_ascii=False)


@contextmanager
def record() -> Iterator[Recording]:
    """Keep what any thread records inside the block. Calls `configure` if nobody has yet.

    Afterwards the process is configured as it was before, or not at all.
    """
    # pytest imports this module in every run, and most runs need no tracing.
    from tellwhy._runtime.spans import SpanSink
    from tellwhy._work.configure import apply, configure, unconfigure

    before = RUNTIME.configuration
    if before is None:
        configure("tests")
    recording = Recording()
    try:
        with (
            RUNTIME.spans.attach(SpanSink(recording.spans.append)),
            RUNTIME.logs.attach(recording.logs.append),
            RUNTIME.events.attach(recording.events.append),
        ):
            yield recording
    finally:
        if before is None:
            unconfigure()
        elif RUNTIME.configuration is not before:
            apply(before)
