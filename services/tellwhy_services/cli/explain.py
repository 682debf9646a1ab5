"""A request's story on the terminal."""

import json
import sys
import time
from collections.abc import Iterator, Sequence

import click
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tellwhy._internal import one_line
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.cli.output import BAD, GOOD, QUIET, WARN, text
from tellwhy_services.queries import formatting
from tellwhy_services.queries.formatting import FAULT_IN_WORDS
from tellwhy_services.queries.search import MAX_PASTE_LENGTH, explain
from tellwhy_services.queries.span_tree import most_telling
from tellwhy_services.queries.views import Matches, RequestSummary, Span, Story, as_json
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store


# A pasted sentence may come without quotes, and hold words that begin with a dash.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="ID", nargs=-1, required=True)
@json_option
@config_option
def command(words: tuple[str, ...], as_json: bool) -> None:
    """Tell one request's whole story: what the customer saw, the true cause and what to check.

    ID is a request id or a part of one, a trace id, the caller's or the provider's id, or a pasted
    sentence or log line. With - it is read from standard input.

    Exits 1 unless exactly one request matches.
    """
    stdin = click.open_file("-", errors="replace")
    pasted = stdin.read(MAX_PASTE_LENGTH + 1) if words == ("-",) else " ".join(words)
    with open_store(load_settings(config_path())) as store:
        found = explain(store, pasted)
    _print(found, as_json)
    sys.exit(0 if isinstance(found, Story) else 1)


def _print(found: Story | Matches, only_json: bool) -> None:
    if isinstance(found, Matches):
        click.echo(_why_no_story(found), err=True)
    if only_json:
        output.print_json(as_json(found))
    elif isinstance(found, Story):
        print_story(found)
    else:
        print_requests(found.matches)


def _why_no_story(found: Matches) -> str:
    if not found.matches:
        return f"No request matches. {formatting.reach(found, time.time())}"
    count = f"More than {len(found.matches)}" if found.more else len(found.matches)
    return f"{count} requests match. Give the id of one."


_MAX_SPANS = 60
_MAX_LINES = 20
_DEEPEST = 10
_STYLE_OF_OUTCOME = {"failed": BAD, "succeeded": GOOD, "cancelled": WARN}


def print_story(story: Story) -> None:
    answer = " ".join(str(part) for part in (story.status, story.code) if part)
    headline = text(story.summary, f"bold {_STYLE_OF_OUTCOME[story.outcome]}")
    output.console().print(headline, text(answer and f"({answer})"), end="\n\n")
    output.print_fields(_verdict(story))
    if story.outcome == "failed":
        output.console().print()
    output.print_fields(_facts(story))
    if len(story.attempts) > 1:
        _section("Attempts of this call", _attempt_rows(story))
    _section("Spans", _span_rows(story.spans), story.more_spans)
    _section("Logs", _log_rows(story), story.more_logs)
    _section("Events", _event_rows(story))


def print_span_tree(spans: Sequence[Span]) -> None:
    """Only the tree of `story.spans`."""
    output.console().print(_grid(list(_span_rows(spans))))


def print_requests(requests: Sequence[RequestSummary]) -> None:
    """Two lines each, so that an id is never folded and can be copied."""
    out = output.console()
    for one in requests:
        result = text(one.code, BAD) if one.code else text("ok", GOOD)
        when = text(formatting.date_and_time(one.time).removesuffix(" UTC"), QUIET)
        first = Text("  ").join([when, _line(one.request_id), result])
        about = (one.summary, one.account_name or one.account_id, one.connection, one.model)
        second = _line(" · ".join(filter(None, about)))
        if out.is_terminal:
            out.print(first, soft_wrap=True)
            out.print(Padding.indent(second, 2))
        else:
            out.print(first, second, sep="  ")


def _verdict(story: Story) -> list[tuple[str, object]]:
    again = story.served_again_at
    return [
        ("Customer saw", story.sentence),
        ("True cause", formatting.true_cause(story)),
        ("Detail", story.detail),
        ("Whose fault", story.fault and FAULT_IN_WORDS[story.fault]),
        ("What to check", story.what_to_check),
        ("Since then", again and f"The account was served {formatting.ago(again, time.time())}."),
    ]


def _facts(story: Story) -> list[tuple[str, object]]:
    took = f", took {formatting.duration(story.duration_s)}" if story.duration_s is not None else ""
    named = story.account_name and f"{story.account_name} ({story.account_id})"
    key = "the account's own key" if story.own_key else "the shared key"
    ago = formatting.ago(story.time, time.time())
    recorded = story.verdict_from == "gateway"
    facts = {
        "Request": story.request_id,
        "Time": f"{formatting.date_and_time(story.time)}, {ago}{took}",
        "Account": named or story.account_id,
        "Model": story.model and f"{story.model}{', streamed' if story.stream else ''}",
        "Connection": story.connection and f"{story.connection}{f', on {key}' if recorded else ''}",
        "Tokens": formatting.tokens(story),
        "Trace": story.trace_id,
        "Caller's id": story.client_request_id,
        "Provider's id": story.upstream_request_id,
        "Source": None if recorded else "Spans and logs only: the gateway has no record of it.",
    }
    # As wide as the verdict's labels, so that the two blocks line up.
    return [(label.ljust(13), value and _line(value)) for label, value in facts.items()]


def _attempt_rows(story: Story) -> Iterator[list[Text]]:
    for number, attempt in enumerate(story.attempts, 1):
        this = attempt.request_id == story.request_id
        yield [
            text(f"{'>' if this else ' '} {number}", "bold" if this else QUIET),
            text(f"+{attempt.time - story.attempts[0].time:.1f} s", QUIET),
            text(attempt.request_id),
            text(attempt.code, BAD) if attempt.code else text(attempt.summary, GOOD),
        ]


def _span_rows(spans: Sequence[Span]) -> Iterator[list[Text]]:
    shown = most_telling(spans, _MAX_SPANS)
    for span, branch in zip(shown, _branches(shown), strict=True):
        yield [
            Text.assemble(text(branch, QUIET), _line(span.name, 60)),
            _line(span.service or "", 30, QUIET),
            text(formatting.duration(span.duration_s), QUIET),
            _line(formatting.span_result(span), style=BAD if span.failed else GOOD),
        ]
    if left_out := len(spans) - len(shown):
        yield [text(f"and {left_out:,} more, which --json gives", QUIET)]


def _branches(spans: Sequence[Span]) -> list[str]:
    """Read from the end, where it is known at which depths a later sibling follows."""
    branches: list[str] = []
    followed: set[int] = set()
    for span in reversed(spans):
        depth = min(span.depth, _DEEPEST)
        rails = "".join("│  " if level in followed else "   " for level in range(1, depth))
        branches.append(rails + ("├─ " if depth in followed else "└─ ") if depth else "")
        followed = {level for level in followed if level < depth} | {depth}
    return branches[::-1]


def _log_rows(story: Story) -> Iterator[list[Text]]:
    for line in story.logs[:_MAX_LINES]:
        style = {"ERROR": BAD, "WARNING": WARN}.get(line.level, QUIET)
        when = text(formatting.time_of_day(line.time), QUIET)
        service = _line(f"{line.service}: " if line.service else "", 32, QUIET)
        said = Text(" " if line.service else "").join([service, _line(line.message, 1000)])
        yield [when, _line(line.level, 10, style), said]
    if (left_out := len(story.logs) - _MAX_LINES) > 0:
        yield [Text(), Text(), text(f"and {left_out:,} more, which --json gives", QUIET)]


def _event_rows(story: Story) -> Iterator[list[Text]]:
    for event in story.events:
        when = text(formatting.time_of_day(event.time), QUIET)
        yield [when, text(event.event), text(json.dumps(event.properties), QUIET)]


def _section(title: str, rows: Iterator[list[Text]], cut: bool = False) -> None:
    if listed := list(rows):
        out = output.console()
        out.print()
        out.print(text(f"{title} (the store holds more)" if cut else title, "bold"))
        out.print(_grid(listed))


def _grid(rows: list[list[Text]]) -> Table:
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True, collapse_padding=False)
    for _ in range(max(map(len, rows), default=0)):
        grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def _line(value: str, longest: int = 300, style: str = "") -> Text:
    """On one line, so that a name with a line break in it cannot pose as another row."""
    return Text(one_line(text(value).plain, longest), style)
