"""One event a line, appended to a file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from tellwhy_services.delivery.sink import Refusals, Sink, SinkError
from tellwhy_services.store.events import PAGE_SIZE, WireEvent

_FILE_ADVICE = "Check the sink's path, its permissions and the free space on that disk."


class JsonlSink(Sink):
    batch_size = PAGE_SIZE

    def __init__(self, path: Path) -> None:
        self._path = path

    def send(self, events: Sequence[WireEvent]) -> Refusals:
        lines = "".join(f"{json.dumps(event)}\n" for event in events).encode()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._append(lines)
        except OSError as error:
            raise SinkError(
                f"{self._path} cannot be written: {error.strerror}", _FILE_ADVICE
            ) from None
        return {}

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
