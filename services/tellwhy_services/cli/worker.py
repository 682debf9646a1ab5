"""`tellwhy worker`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

import click

import tellwhy
from tellwhy._internal import printable
from tellwhy_services import worker
from tellwhy_services.cli.options import Duration, json_option
from tellwhy_services.errors import InputError, SetupError
from tellwhy_services.worker.settings import DEFAULT_TIMEOUT_S, WorkerSettings

_model_option = click.option("--model", help="The model to call.  [default: TELLWHY_MODEL]")


def _as_seconds(_: click.Context, __: click.Parameter, span: timedelta) -> float:
    if not span:
        raise click.BadParameter("It must be longer than 0s.")
    return span.total_seconds()


_timeout_option = click.option(
    "--timeout",
    type=Duration(),
    default=f"{DEFAULT_TIMEOUT_S}s",
    show_default=True,
    callback=_as_seconds,
    help="The longest silence that an attempt sits through.",
)


@click.group("worker")
def command() -> None:
    """Send one prompt or a file of jobs.

    \b
    Example:
      export TELLWHY_BASE_URL=http://127.0.0.1:8787/v1
      export TELLWHY_API_KEY=... TELLWHY_MODEL=...
      tellwhy worker ask "Name three rivers."
    """


@command.command()
@click.argument("prompt")
@click.option("--stream", is_flag=True, help="Print the answer as it arrives.")
@_model_option
@_timeout_option
@json_option
def ask(prompt: str, stream: bool, model: str | None, timeout: float, as_json: bool) -> None:
    """Send PROMPT, or standard input for -, and print the answer.

    A failure is logged to standard error and exits 1. --json prints the response, each chunk of a
    stream, or the failure's envelope, one to a line.

    \b
    Example:
      tellwhy worker ask --stream "Name three rivers."
    """
    with worker.Client(model=model, timeout=timeout) as client:
        _start_telemetry()
        prompt = _read_prompt() if prompt == "-" else prompt
        if not prompt.strip():
            raise InputError("The prompt is empty. Give the text to send.")
        try:
            with _text_output() as write:
                for answer in client.chat_stream(prompt) if stream else [client.chat(prompt)]:
                    write(f"{json.dumps(answer.body)}\n" if as_json else answer.text)
        except tellwhy.Failure as failure:
            if as_json:
                click.echo(json.dumps(failure.envelope()))
            raise SystemExit(1) from None


@command.command()
@click.argument("jobs", type=click.File("rb"))
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="RESULTS",
    help="The file that results are added to.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1000),
    default=8,
    show_default=True,
    help="How many jobs are under way at once.",
)
@click.option("--retry-failed", is_flag=True, help="Also send the jobs whose result is a failure.")
@_model_option
@_timeout_option
@json_option
def run(
    jobs: BinaryIO,
    out: Path,
    concurrency: int,
    retry_failed: bool,
    model: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Send each job in JOBS that has no result yet.

    Both files are in OpenAI's batch formats. A spent allowance, a refused key or an unknown default
    model stops the run; the same command resumes it. It exits 0 once every job has succeeded.

    \b
    Example:
      echo '{"custom_id": "a", "url": "/v1/chat/completions", "body":' \\
        '{"messages": [{"role": "user", "content": "Hi"}]}}' > jobs.jsonl
      tellwhy worker run jobs.jsonl --out results.jsonl
    """
    from tellwhy_services.worker import batch

    settings = WorkerSettings.load(model=model)
    _start_telemetry()
    report = batch.run_file(jobs, out, settings, concurrency, timeout, retry_failed=retry_failed)
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report.in_words(out))
    raise SystemExit(0 if report.counts.succeeded == report.counts.total else 1)


def _read_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8 text. Convert it first.") from None


def _start_telemetry() -> None:
    try:
        tellwhy.configure(service_name="tellwhy-worker")
    except ValueError as error:
        raise SetupError(str(error)) from None


@contextmanager
def _text_output() -> Iterator[Callable[[str], None]]:
    """Writes text unchanged to a pipe, and without control characters to a terminal."""
    line_is_open = False

    def write(text: str) -> None:
        nonlocal line_is_open
        shown = printable(text.replace("\r", "")) if sys.stdout.isatty() else text
        click.echo(shown.encode(errors="replace"), nl=False)
        line_is_open = not shown.endswith("\n") if shown else line_is_open

    try:
        yield write
    finally:
        if line_is_open:
            click.echo()
