"""A file of results in OpenAI's batch output format. It is also the record of what is done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from tellwhy import Failure
from tellwhy_services.errors import SetupError
from tellwhy_services.worker.answers import Answer
from tellwhy_services.worker.files import json_bytes, strict
from tellwhy_services.worker.lines import BadLine, parse_line

_OTHER_FILE = "Repair it, or name another file with --out."


@contextmanager
def open_results(path: Path) -> Iterator["Results"]:
    """Raises `SetupError` if the file cannot be used, and then leaves it as it is."""
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise OSError("it is not a regular file, which a run needs in order to resume")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            if not lock_descriptor(file.fileno(), blocking=False):
                raise SetupError(f"Another run is writing {path}. Wait for it to end.")
            results = Results(file, path)
        except OSError as error:
            reason = error.strerror or error
            raise SetupError(f"{path} cannot hold the results: {reason}. {_OTHER_FILE}") from None
        yield results
        os.fsync(file.fileno())


class Results:
    """`succeeded` says, for each recorded `custom_id`, whether its job did."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.succeeded: dict[str, bool] = {}
        self._file = file
        self._path = path
        self._write_error: OSError | None = None
        self._load()

    def add_answer(self, custom_id: str, answer: Answer) -> None:
        response = {"status_code": 200, "request_id": answer.request_id, "body": answer.body}
        self._add(custom_id, response, None)

    def add_failure(self, custom_id: str, failure: Failure) -> None:
        response = {
            "status_code": failure.status,
            "request_id": failure.request_id,
            "body": failure.envelope(),
        }
        error = {"code": failure.code or failure.kind, "message": failure.sentence}
        self._add(custom_id, response, error)

    def _add(self, custom_id: str, response: object, error: object) -> None:
        result = {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": custom_id,
            "response": response,
            "error": error,
        }
        self._append(json_bytes(strict(result)) + b"\n")
        self.succeeded[custom_id] = error is None

    def _append(self, data: bytes) -> None:
        try:
            # Nothing may follow half a line, or the next run could not tell it from damage.
            while data and not self._write_error:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._write_error = error
        if self._write_error:
            raise SetupError(
                f"{self._path} cannot be written: {self._write_error.strerror}. "
                "Fix that and run again to go on."
            )

    def _load(self) -> None:
        self._file.seek(0)
        whole_bytes, line = 0, b"\n"
        with os.fdopen(self._file.fileno(), "rb", closefd=False) as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    result = parse_line(line)
                except BadLine as problem:
                    if not _is_torn(line):
                        raise self._refusal(number, str(problem)) from None
                    self._file.truncate(whole_bytes)
                    return
                if result is not None:
                    self._note(result, number)
                whole_bytes += len(line)
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def _note(self, result: dict[str, Any], number: int) -> None:
        match result:
            case {"custom_id": str(custom_id), "response": {"status_code": status}}:
                self.succeeded[custom_id] = status == 200 and not result.get("error")
            case {"custom_id": str(custom_id), "error": dict()}:
                self.succeeded[custom_id] = False
            case _:
                raise self._refusal(number, "it is not a job's result.")

    def _refusal(self, number: int, problem: str) -> SetupError:
        return SetupError(f"{self._path}, line {number}: {problem} {_OTHER_FILE}")


def _is_torn(line: bytes) -> bool:
    """Whether a killed run could have left this line. A power cut can leave zero bytes."""
    return not line.endswith(b"\n") and line.startswith((b"{", b"\0"))
