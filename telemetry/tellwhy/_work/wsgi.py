"""The door for WSGI apps."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from itertools import chain, islice
from typing import Any

from tellwhy._errors.failure import Failure
from tellwhy._work.envelope import ID_HEADERS, envelope_parts, error_event, error_response
from tellwhy._work.http import WORK_KEY, HttpDoor
from tellwhy._work.lifecycle import Lifecycle

Headers = list[tuple[str, str]]
StartResponse = Callable[..., Callable[[bytes], object]]


class WSGIMiddleware(HttpDoor):
    """Wrap a WSGI app. It takes the options of `Middleware`, and does the same."""

    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(app, **options)
        # Flask would report a `Failure` as a crash. `app` is a Flask object or its `wsgi_app`.
        if register := getattr(getattr(app, "__self__", app), "register_error_handler", None):
            register(Failure, error_response)

    def __call__(self, environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
        if WORK_KEY in environ:
            return self.app(environ, start_response)  # type: ignore[no-any-return]
        path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        # WSGI decodes a path's bytes as Latin-1.
        path = path.encode("latin-1", "replace").decode(errors="replace")
        scheme = environ.get("wsgi.url_scheme", "http")
        lifecycle = self._begin(environ["REQUEST_METHOD"], path, scheme, headers_in(environ))
        environ[WORK_KEY], lifecycle.work.make_response = True, _as_wsgi_app
        with lifecycle:
            try:
                return _Exchange(lifecycle, environ, start_response).run(self.app)
            except BaseException:
                # Such as the `SystemExit` with which gunicorn stops a worker that has timed out.
                lifecycle.is_cancelled = True
                lifecycle.end()
                raise


class _Exchange:
    """Holds back the app's status and headers while the envelope may still replace them."""

    def __init__(
        self, lifecycle: Lifecycle, environ: dict[str, Any], start_response: StartResponse
    ) -> None:
        self._lifecycle = lifecycle
        self._work = lifecycle.work
        self._environ = environ
        self._start_response = start_response
        self._status = "500 Internal Server Error"
        self._headers: Headers = []

    def run(self, app: Any) -> Iterable[bytes]:
        work, lifecycle = self._work, self._lifecycle
        body: Iterable[bytes] = ()
        first: list[bytes] = []
        try:
            body = app(self._environ, self._start)
            if not (is_whole := isinstance(body, list | tuple) or self._is_file(body)):
                # A server sends no headers before the first chunk, so this delays nothing.
                first = list(islice(rest := iter(body), 1))
            if work.unhandled and self._status.startswith("500"):
                lifecycle.caught(work.unhandled)
            elif not (work.failure and work.stream and self._status < "300"):
                self._commit()
        except Exception as error:
            lifecycle.caught(error, propagates=work.status is not None)
            if work.status is not None:
                _close(body)
                raise
        if work.status is None and work.failure:
            _close(body)
            body, is_whole = [self._commit_envelope(work.failure)], True
        if is_whole or not first or len(first[0]) >= _content_length(self._headers):
            lifecycle.end()
        return body if is_whole else Body(lifecycle, chain(first, rest), self._headers, body)

    def _start(self, status: str, headers: Headers, exc_info: Any = None) -> Any:
        if exc_info and self._work.status is not None:
            self._work.status = int(status[:3])
            return self._start_response(status, self._with_ids(headers), exc_info)
        self._status, self._headers = status, headers
        # Flask forgets its request before it returns.
        rule = getattr(self._environ.get("werkzeug.request"), "url_rule", None)
        self._lifecycle.http_route = rule and rule.rule
        if status < "400":
            # The app made an error response, and then found a way to succeed.
            self._work.failure = None
        return self._write

    def _write(self, data: bytes) -> None:
        self._commit()
        self._servers_write(data)

    def _commit(self) -> None:
        if self._work.status is None:
            self._work.status = int(self._status[:3])
            self._servers_write = self._start_response(self._status, self._with_ids(self._headers))

    def _commit_envelope(self, failure: Failure) -> bytes:
        body, status, headers = envelope_parts(failure, self._work)
        kept = [pair for pair in self._headers if survives_envelope(pair[0])]
        self._status, self._headers = _status_line(status), [*kept, *headers.items()]
        self._commit()
        return body

    def _with_ids(self, headers: Headers) -> Headers:
        others = [pair for pair in headers if pair[0].lower() not in ID_HEADERS]
        return others + [(name, self._work.id) for name in ID_HEADERS]

    def _is_file(self, body: object) -> bool:
        """A server sends its own file wrapper with `sendfile`, if it gets it back unwrapped."""
        wrapper = self._environ.get("wsgi.file_wrapper")
        return isinstance(wrapper, type) and isinstance(body, wrapper)


class Body:
    """A response's chunks, each made inside its work. An event stream ends with the envelope."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        chunks: Iterable[bytes],
        headers: Headers,
        source: object = None,
    ) -> None:
        self._lifecycle = lifecycle
        self._chunks = iter(chunks)
        self._is_event_stream = is_plain_event_stream(headers)
        self._bytes_left = _content_length(headers)
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        lifecycle = self._lifecycle
        with lifecycle:
            try:
                chunk = next(self._chunks)
            except StopIteration:
                lifecycle.end()
                raise
            except Exception as error:
                self._chunks = iter(())
                if event := last_event(lifecycle, error, is_event_stream=self._is_event_stream):
                    return event
                raise
        self._bytes_left -= len(chunk)
        return chunk

    def close(self) -> None:
        lifecycle = self._lifecycle
        with lifecycle:
            # A server may stop reading once it has as many bytes as were announced.
            lifecycle.is_cancelled = self._bytes_left > 0
            try:
                _close(self._source)
            finally:
                lifecycle.end()


def last_event(lifecycle: Lifecycle, error: Exception, *, is_event_stream: bool) -> bytes | None:
    """End work whose body has failed. Without an event, the server must cut the connection."""
    failure = lifecycle.caught(error, propagates=not is_event_stream)
    event = error_event(failure, lifecycle.work) if is_event_stream else None
    lifecycle.end()
    return event


def is_plain_event_stream(headers: Iterable[tuple[str, str]]) -> bool:
    known = {name.lower(): value for name, value in headers}
    is_event_stream = known.get("content-type", "").startswith("text/event-stream")
    return is_event_stream and "content-encoding" not in known


def survives_envelope(header: str) -> bool:
    """What the app's middleware added to a response, such as CORS headers, stays."""
    name = header.lower()
    describes_body = name.startswith("content-") and name != "content-security-policy"
    return not (describes_body or name in ("cache-control", "etag", "transfer-encoding"))


def headers_in(environ: Mapping[str, Any]) -> dict[bytes, bytes]:
    return {
        name[5:].replace("_", "-").lower().encode(): value.encode("latin-1", "replace")
        for name, value in environ.items()
        if name.startswith("HTTP_") and isinstance(value, str)
    }


def _content_length(headers: Headers) -> float:
    lengths = (value for name, value in headers if name.lower() == "content-length")
    return int(length) if (length := next(lengths, "")).isdecimal() else math.inf


def _close(body: object) -> None:
    if close := getattr(body, "close", None):
        close()


def _as_wsgi_app(body: bytes, status: int, headers: dict[str, str]) -> object:
    def respond(_environ: object, start_response: StartResponse) -> list[bytes]:
        start_response(_status_line(status), list(headers.items()))
        return [body]

    return respond


def _status_line(status: int) -> str:
    return f"{status} {HTTPStatus(status).phrase}"
