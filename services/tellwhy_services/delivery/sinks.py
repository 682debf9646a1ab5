"""The interface of a sink, the file sink, and opening any sink from its settings."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import ValidationError
from yarl import URL

from tellwhy import describe_failure, register_secret
from tellwhy._internal import one_line, scrub_value
from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.keys import key_from_env, value_from_env
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import SinkSection, check_sink_url
from tellwhy_services.store.events import PAGE_SIZE, WireEvent

TIMEOUT_S = 15
_FILE_ADVICE = "Check the sink's path, its permissions and the free space on that disk."
# Any long piece of a path or a query may be what admits the sender.
_TOKEN = re.compile(r"(?=[^/]*[0-9A-Z])[^/]{16,}")


class SinkError(Exception):
    """Only the first `delivered` events of the batch arrived for certain.

    `gone` means that the sink asked not to be called again.
    """

    delivered = 0

    def __init__(
        self, problem: str, advice: str, *, wait_s: float | None = None, gone: bool = False
    ) -> None:
        self.problem = one_line(scrub_value(problem, emails=True), 400)
        self.advice = advice
        self.wait_s = wait_s
        self.gone = gone
        super().__init__(f"{self.problem} — {self.advice}")


class Sink(ABC):
    """Used by one thread at a time."""

    # How many events `send` takes at once.
    batch_size = 1

    @abstractmethod
    def send(self, events: Sequence[WireEvent]) -> None:
        """Return only when the sink has every one of them. Raises `SinkError`."""

    @abstractmethod
    def probe(self) -> str:
        """Say what could be checked without sending an event. Raises `SinkError`."""

    def pause_s(self) -> float:
        """How long to leave the sink alone after a `send` that worked."""
        return 0

    def close(self) -> None:
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def send(sink: Sink, events: Sequence[WireEvent]) -> None:
    """Whatever a client library raises becomes a `SinkError` too, and so gets its backoff."""
    try:
        sink.send(events)
    except SinkError:
        raise
    except Exception as error:
        problem = describe_failure(error, type(error).__name__, 300)
        raise SinkError(problem, "Check the sink's settings.") from error


class JsonlSink(Sink):
    batch_size = PAGE_SIZE

    def __init__(self, path: Path) -> None:
        self._path = path

    def send(self, events: Sequence[WireEvent]) -> None:
        lines = "".join(f"{json.dumps(event)}\n" for event in events).encode()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._append(lines)
        except OSError as error:
            raise SinkError(
                f"{self._path} cannot be written: {error.strerror}", _FILE_ADVICE
            ) from None

    def _append(self, lines: bytes) -> None:
        # Opened for each batch, so that the file can be rotated at any time.
        with self._path.open("a+b") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                # A crash or a full disk can leave half a line, which must not spoil the next.
                if file.read(1) != b"\n":
                    file.write(b"\n")
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())

    def probe(self) -> str:
        nearest = next(path for path in (self._path, *self._path.parents) if os.path.lexists(path))
        if nearest == self._path and not nearest.is_file():
            raise SinkError(f"{nearest} is not a regular file", "Set path to a file's name.")
        if nearest != self._path and not nearest.is_dir():
            raise SinkError(f"{nearest} is not a folder", _FILE_ADVICE)
        if not os.access(nearest, os.W_OK):
            raise SinkError(f"{nearest} cannot be written", _FILE_ADVICE)
        return f"{self._path} can be written."


def open_sink(settings: Settings, section: SinkSection) -> Sink:
    """Contacts nothing. Raises `SetupError`."""
    try:
        if section.path:
            return JsonlSink(settings.resolve(section.path))
        return _open_http_sink(section, _url(section))
    except SetupError as error:
        raise SetupError(f"The sink {section.id}: {error}") from None


def _open_http_sink(section: SinkSection, url: str) -> Sink:
    from tellwhy_services.delivery.http import Endpoint
    from tellwhy_services.delivery.slack import SlackSink
    from tellwhy_services.delivery.webhook import WebhookSink, signing_keys

    if not section.secret_env:
        return SlackSink(Endpoint(url))
    if section.type == "posthog":
        return _open_posthog(url, section.secret_env)
    return WebhookSink(Endpoint(url), signing_keys(section.secret_env), section.concurrency)


def _open_posthog(host: str, variable: str) -> Sink:
    token = key_from_env(variable)
    if token.startswith("phx_"):
        raise SetupError(f"{variable} holds a personal key. Use the project's token, phc_...")
    try:
        from tellwhy_services.delivery.posthog import PostHogSink
    except ImportError:
        raise missing_extra("PostHog", "posthog") from None
    return PostHogSink(host, token)


def _url(section: SinkSection) -> str:
    url = value_from_env(section.url_env) if section.url_env else section.url
    try:
        parts = URL(checked := check_sink_url(url))
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise SetupError(f"the URL in {section.url_env}: {why}.") from None
    except ValueError:
        raise SetupError("its URL is not valid. Check the host and the port.") from None
    tokens = filter(_TOKEN.fullmatch, (*parts.parts, *parts.query.values()))
    for secret in (parts.password or parts.user or "", *tokens):
        register_secret(secret)
    return checked
