"""A file of jobs in OpenAI's batch input format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from tellwhy._internal import one_line
from tellwhy_services.errors import SetupError
from tellwhy_services.worker.lines import BadLine, parse_line
from tellwhy_services.worker.requests import CHAT, EMBEDDINGS, Request

# What the gateway takes as a request's body.
_MAX_LINE_BYTES = 32 * 1024 * 1024
_MAX_PROBLEMS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Job:
    custom_id: str
    request: Request


class JobFile:
    """Checks every line at once, and raises `SetupError`. It keeps only the ids in memory.

    `line_of` gives each job's line number, in the file's order.
    """

    def __init__(self, file: BinaryIO, name: str, default_model: str | None) -> None:
        self.line_of: dict[str, int] = {}
        self._file = file
        self._name = name
        self._default_model = default_model
        self._check()

    def read(self, lines: set[int]) -> Iterator[Job]:
        """The jobs on these lines. Raises `SetupError` if one is no longer what was checked."""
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
            raise SetupError(f"{self._name} changed during the run. Run again to go on with it.")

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
            raise SetupError("\n".join([*problems, "No job was sent."]))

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
        route = str(job.get("url", CHAT)).removeprefix("/v1")
        if not (isinstance(custom_id, str) and custom_id):
            raise BadLine('it needs a "custom_id" that is text, like "job-1".')
        if str(job.get("method", "POST")).upper() != "POST":
            raise BadLine('its "method" must be "POST".')
        if route not in (CHAT, EMBEDDINGS):
            raise BadLine(f'its "url" must be "/v1{CHAT}" or "/v1{EMBEDDINGS}".')
        if not isinstance(body, dict):
            raise BadLine('it needs a "body" that is a JSON object: the request to send.')
        try:
            return Job(custom_id, Request.build(route, body, self._default_model))
        except SetupError as error:
            raise BadLine(str(error)) from None
