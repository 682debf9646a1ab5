"""A file of jobs and a file of results, in OpenAI's batch formats."""

import json
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from tellwhy import Failure
from tellwhy._internal import one_line
from tellwhy_services.errors import InputError, SetupError
from tellwhy_services.worker.calls import CHAT, ROUTES, Answer, EncodedRequest
from tellwhy_services.worker.files import json_bytes, replacing, strict

# What the gateway takes as a request's body.
_MAX_LINE_BYTES = 32 * 1024 * 1024
_MAX_PROBLEMS_SHOWN = 10

_OTHER_FILE = "Repair it, or name another file with --out."


class BadLine(Exception):
    """Its text says what is wrong, and never quotes the line: that may hold a prompt."""

    def __init__(self, problem: str, *, spoils_the_rest: bool = False) -> None:
        super().__init__(problem)
        self.spoils_the_rest = spoils_the_rest


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None for a blank line."""
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        document = json.loads(text)
    except UnicodeDecodeError:
        raise BadLine("it is not UTF-8. Save the file as UTF-8.", spoils_the_rest=True) from None
    except json.JSONDecodeError as error:
        raise BadLine(
            f"it is not valid JSON ({error.msg}: column {error.colno}). "
            "Write one whole object on each line."
        ) from None
    except (RecursionError, ValueError):
        raise BadLine("it is nested too deeply, or holds an absurdly long number.") from None
    if not isinstance(document, dict):
        raise BadLine("it is not a JSON object. Write one object on each line.")
    return document


@dataclass(frozen=True, slots=True)
class Job:
    custom_id: str
    request: EncodedRequest
    names_its_model: bool


class JobFile:
    """Checks every line at once, and raises `InputError`. It keeps only the ids in memory.

    `line_of` gives each job's line number, in the file's order.
    """

    def __init__(self, file: BinaryIO, name: str, default_model: str | None) -> None:
        self.line_of: dict[str, int] = {}
        self._file = file
        self._name = name
        self._default_model = default_model
        self._check()

    def read(self, lines: set[int]) -> Iterator[Job]:
        """The jobs on these lines. Raises `InputError` if one is no longer what was checked."""
        unread = len(lines)
        for number, line in self._lines():
            if number in lines:
                try:
                    job = self._parse(line)
                except BadLine:
                    break
                if job is None or self.line_of.get(job.custom_id) != number:
                    break
                unread -= 1
                yield job
        if unread:
            raise InputError(f"{self._name} changed during the run. Run again to go on with it.")

    def _check(self) -> None:
        problems = []
        for number, line in self._lines():
            try:
                self._note(self._parse(line), number)
            except BadLine as problem:
                problems.append(f"{self._name}, line {number}: {problem}")
                if problem.spoils_the_rest or len(problems) == _MAX_PROBLEMS_SHOWN:
                    break
        if problems:
            raise InputError("\n".join([*problems, "No job was sent."]))

    def _note(self, job: Job | None, number: int) -> None:
        if job and (first := self.line_of.setdefault(job.custom_id, number)) != number:
            quoted = one_line(json.dumps(job.custom_id, ensure_ascii=False), 200)
            raise BadLine(f"its custom_id {quoted} repeats line {first}. Give each job its own.")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return enumerate(iter(partial(self._file.readline, _MAX_LINE_BYTES + 1), b""), start=1)

    def _parse(self, line: bytes) -> Job | None:
        if len(line) > _MAX_LINE_BYTES:
            raise BadLine(f"it is over {_MAX_LINE_BYTES >> 20} MiB.", spoils_the_rest=True)
        if (job := parse_line(line)) is None:
            return None
        custom_id, body = job.get("custom_id"), job.get("body")
        route = ROUTES.get(str(job.get("url", CHAT.path)).removeprefix("/v1"))
        if not (isinstance(custom_id, str) and custom_id):
            raise BadLine('it needs a "custom_id" that is text, like "job-1".')
        if str(job.get("method", "POST")).upper() != "POST":
            raise BadLine('its "method" must be "POST".')
        if route is None:
            paths = ", ".join(one.path for one in ROUTES.values())
            raise BadLine(f'its "url" must be one of {paths}.')
        if not isinstance(body, dict):
            raise BadLine('it needs a "body" that is a JSON object: the request to send.')
        try:
            request = EncodedRequest.build(route, body, self._default_model)
        except SetupError as error:
            raise BadLine(str(error)) from None
        return Job(custom_id, request, names_its_model=bool(body.get("model")))


@contextmanager
def open_results(path: Path) -> Iterator["Results"]:
    """Raises `TellwhyError` if the file cannot be used, and then leaves it as it is."""
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise OSError("it is not a regular file, which a run needs in order to resume")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            # A run that has just ended may have put a new file in the place of the one opened here.
            is_ours = lock_descriptor(file.fileno(), blocking=False)
            if not (is_ours and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                raise InputError(f"Another run is writing {path}. Wait for it to end.")
            results = Results(file, path)
        except OSError as error:
            reason = error.strerror or error
            raise InputError(f"{path} cannot hold the results: {reason}. {_OTHER_FILE}") from None
        yield results
        os.fsync(file.fileno())
        results.drop_superseded()


class Results:
    """`succeeded` says, for each recorded `custom_id`, whether its job did."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.succeeded: dict[str, bool] = {}
        self._file = file
        self._path = path
        self._write_error: OSError | None = None
        self._lines = 0
        self._line_of_failure: dict[str, int] = {}
        self._superseded_lines: set[int] = set()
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

    def drop_superseded(self) -> None:
        """Remove each failure that a later result replaces, so that a job has one line.

        Call it last. Until then both lines stand, so a run that is killed loses neither.
        """
        if not self._superseded_lines:
            return
        try:
            mode = stat.S_IMODE(self._path.stat().st_mode)
            with replacing(self._path, mode) as new, self._path.open("rb") as old:
                numbered = enumerate(old, start=1)
                new.writelines(line for n, line in numbered if n not in self._superseded_lines)
        except OSError as error:
            raise InputError(
                f"{self._path} holds every result, but the failures that they replace could not "
                f"be removed: {error.strerror}. Fix that and run again."
            ) from None

    def _add(self, custom_id: str, response: object, error: object) -> None:
        result = {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": custom_id,
            "response": response,
            "error": error,
        }
        self._append(json_bytes(strict(result)) + b"\n")
        self._lines += 1
        self._set_outcome(custom_id, error is None, self._lines)

    def _set_outcome(self, custom_id: str, succeeded: bool, line: int) -> None:
        self.succeeded[custom_id] = succeeded
        if earlier := self._line_of_failure.pop(custom_id, None):
            self._superseded_lines.add(earlier)
        if not succeeded:
            self._line_of_failure[custom_id] = line

    def _append(self, data: bytes) -> None:
        try:
            # Nothing may follow half a line, or the next run could not tell it from damage.
            while data and not self._write_error:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._write_error = error
        if self._write_error:
            raise InputError(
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
                self._lines = number
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def _note(self, result: dict[str, Any], number: int) -> None:
        match result:
            case {"custom_id": str(custom_id), "response": {"status_code": status}}:
                self._set_outcome(custom_id, status == 200 and not result.get("error"), number)
            case {"custom_id": str(custom_id), "error": dict()}:
                self._set_outcome(custom_id, False, number)
            case _:
                raise self._refusal(number, "it is not a job's result.")

    def _refusal(self, number: int, problem: str) -> InputError:
        return InputError(f"{self._path}, line {number}: {problem} {_OTHER_FILE}")


def _is_torn(line: bytes) -> bool:
    """Whether a killed run could have left this line. A power cut can leave zero bytes."""
    return not line.endswith(b"\n") and line.startswith((b"{", b"\0"))
