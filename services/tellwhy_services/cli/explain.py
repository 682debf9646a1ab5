"""A request's story on the terminal."""

import shlex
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
from tellwhy_services.queries.pastes import MAX_PASTE_LENGTH
from tellwhy_services.queries.search import explain
from tellwhy_services.queries.span_tree import most_relevant
from tellwhy_services.queries.views import Matches, RequestSummary, Span, Story, as_json
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store

_MAX_SPANS = 60
_MAX_LINES = 20
_MAX_DEPTH = 10
_STYLE_OF_OUTCOME = {"failed": BAD, "succeeded": GOOD, "cancelled": WARN}


# A pasted sentence may come without quotes, and hold words that begin with a dash.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="ID", nargs=-1, required=True)
@json_option
@config_option
def command(words: tuple[str, ...], as_json: bool) -> None:
    """Tell one request's whole story: what the customer saw, the true cause and what to check.

    ID is a request id or a part of one, a trace id, the caller's or the provider's id, or a pasted
    sentence or log line. With - it is read from standard input.

    If several requests match, or one matches only by a few digits, it lists them and exits 1.
    """
    stdin = click.open_file("-", errors="replace")
    pasted = stdin.read(MAX_PASTE_LENGTH + 1) if words == ("-",) else " ".join(words)
    settings = load_settings(config_path())
    with open_store(settings) as store:
        found = explain(store, pasted, settings)
    _print(found, as_json)
    sys.exit(0 if isinstance(found, Story) else 1)


def _print(found: Story | Matches, only_json: bool) -> None:
    if missing := formatting.not_found(found):
        output.console(stderr=True).print(text(missing, WARN))
    if isinstance(found, Matches):
        for line in _why_no_story(found):
            output.console(stderr=True).print(text(line))
    if only_json:
        output.print_json(as_json(found))
    elif isinstance(found, Story):
        print_story(found)
    else:
        print_requests(found.matches)


def _why_no_story(found: Matches) -> Iterator[str]:
    if found.client_timeout:
        yield formatting.CLIENT_TIMEOUT
    if found.total:
        listed = f" The latest {len(found.matches)} follow." if found.more else ""
        count = "1 request matches" if found.total == 1 else f"{found.total:,} requests match"
        yield f"{count}. {found.matched}{listed} For a request's story, give its whole id."
    else:
        yield f"No request matches. {formatting.reach(found, time.time())}"
    for account in found.accounts:
        command = f"tellwhy failures --account {shlex.quote(account.id)}"
        yield f"For the account {account.name or account.id}, run: {command}"


def print_story(story: Story) -> None:
    answer = " ".join(str(part) for part in (story.status, story.code) if part)
    if story.outcome == "cancelled":
        answer = story.outcome
    headline = text(story.summary, f"bold {_STYLE_OF_OUTCOME[story.outcome]}")
    output.console().print(headline, text(answer and f"({answer})"), end="\n\n")
    if related := formatting.about_same_id(story):
        output.console().print(_line(related, style=WARN))
        print_requests(story.same_id)
        output.console().print()
    output.print_fields(_verdict(story))
    if story.outcome != "succeeded":
        output.console().print()
    output.print_fields(_facts(story))
    _section("Calls", _call_rows(story))
    title, caveat = formatting.about_attempts(story)
    if title:
        _section(title, _attempt_rows(story))
    if caveat:
        output.console().print(Padding.indent(text(caveat, QUIET), 2))
    _section("Spans", _span_rows(story.spans), story.more_spans)
    _section("Logs", _log_rows(story), story.more_logs)
    _section("Events", _event_rows(story))
    if story.other_spans or story.other_logs:
        rest = "\nThe trace also holds another call's spans or logs, which --json gives."
        output.console().print(text(rest, QUIET))


def print_span_tree(spans: Sequence[Span]) -> None:
    """Only the tree of `story.spans`."""
    output.console().print(_grid(list(_span_rows(spans))))


def print_requests(requests: Sequence[RequestSummary]) -> None:
    """Two lines each, so that an id is never folded and can be copied."""
    out = output.console()
    for one in requests:
        result = _result(one)
        when = text(formatting.date_and_time(one.time).removesuffix(" UTC"), QUIET)
        first = Text("  ").join([when, _line(one.request_id), result])
        summary = f"{one.summary} (a guess)" if one.is_guess else one.summary
        about = (
            summary,
            one.account_name or one.account_id,
            one.service,
            one.connection,
            one.model,
        )
        second = _line(" · ".join(filter(None, about)))
        if out.is_terminal:
            out.print(first, soft_wrap=True)
            out.print(Padding.indent(second, 2))
        else:
            out.print(first, second, sep="  ")


def _verdict(story: Story) -> list[tuple[str, object]]:
    again, guess = story.served_again_at, formatting.guess(story)
    return [
        ("Customer saw" if formatting.was_sentence_sent(story) else "Sentence", story.sentence),
        ("Status", formatting.statuses(story)),
        ("Waiting for", story.waited_for),
        ("Guessed cause" if guess else "True cause", formatting.true_cause(story)),
        ("Not certain", guess and text(f"{guess} See `tellwhy unrecognised`.", WARN)),
        ("Detail", story.detail),
        ("Whose fault", formatting.whose_fault(story.fault, bool(guess))),
        ("What to check", story.what_to_check),
        ("Since then", again and f"The account was served {formatting.ago(again, time.time())}."),
    ]


def _facts(story: Story) -> list[tuple[str, object]]:
    took = f", took {formatting.duration(story.duration_s)}" if story.duration_s is not None else ""
    has_name = story.account_name not in (None, story.account_id)
    key = formatting.whose_key(story)
    ago = formatting.ago(story.time, time.time())
    recorded = story.verdict_from == "gateway"
    facts = {
        "Request": story.request_id,
        "Time": f"{formatting.date_and_time(story.time)}, {ago}{took}",
        "Account": f"{story.account_name} ({story.account_id})" if has_name else story.account_id,
        "Key": formatting.callers_key(story),
        "Route": story.route,
        "Model": story.model and f"{story.model}{', streamed' if story.stream else ''}",
        "Connection": story.connection and f"{story.connection}{f', on {key}' if recorded else ''}",
        "Tokens": formatting.tokens(story),
        "Trace": story.trace_id,
        "Trace link": story.trace_url,
        "Caller's id": story.client_request_id,
        "Provider's id": story.upstream_request_id,
        "Source": formatting.source(story),
        "Matched": story.matched,
    }
    # As wide as the verdict's labels, so that the two blocks line up.
    return [(label.ljust(13), value and _line(value, 2000)) for label, value in facts.items()]


def _call_rows(story: Story) -> Iterator[list[Text]]:
    for call in story.calls[:_MAX_LINES]:
        style = {"served": GOOD, "failed": BAD}.get(call.outcome, WARN)
        first = call.first_output_s
        timing = "" if first is None else f", first output at {formatting.duration(first)}"
        yield [
            _line(" · ".join(filter(None, (call.connection, call.model))), 80),
            text(f"took {formatting.duration(call.duration_s)}{timing}", QUIET),
            _line(f"{call.status or ''} {call.summary}".strip(), style=style),
            text(f"incident {call.incident_id}" if call.incident_id else "", WARN),
        ]
    if (left_out := len(story.calls) - _MAX_LINES) > 0:
        yield [text(f"and {left_out:,} more, which --json gives", QUIET)]


def _attempt_rows(story: Story) -> Iterator[list[Text]]:
    for attempt in story.attempts:
        this = attempt.request_id == story.request_id
        yield [
            text(f"{'>' if this else ' '} {attempt.number}", "bold" if this else QUIET),
            text(f"+{attempt.time - story.attempts[0].time:.1f} s", QUIET),
            text(f"took {formatting.duration(attempt.duration_s or 0)}", QUIET),
            _line(attempt.request_id),
            _result(attempt),
        ]


def _span_rows(spans: Sequence[Span]) -> Iterator[list[Text]]:
    shown = most_relevant(spans, _MAX_SPANS)
    for span, branch in zip(shown, _branches(shown), strict=True):
        yield [
            Text.assemble(text(branch, QUIET), _line(span.name, 60)),
            _line(formatting.span_place(span), 60, QUIET),
            text(formatting.duration(span.duration_s), QUIET),
            _line(
                formatting.span_result(span), style=_STYLE_OF_OUTCOME[formatting.span_outcome(span)]
            ),
        ]
    if left_out := len(spans) - len(shown):
        yield [text(f"and {left_out:,} more, which --json gives", QUIET)]


def _branches(spans: Sequence[Span]) -> list[str]:
    """The tree's lines. Built in reverse, because each depends on whether a sibling follows."""
    branches: list[str] = []
    followed: set[int] = set()
    for span in reversed(spans):
        depth = min(span.depth, _MAX_DEPTH)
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
        yield [
            when,
            text(event.event),
            text(", ".join(map(" ".join, formatting.properties(event.properties))), QUIET),
        ]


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


def _result(request: RequestSummary) -> Text:
    return _line(formatting.result(request), style=_STYLE_OF_OUTCOME[request.outcome])


def _line(value: str, longest: int = 300, style: str = "") -> Text:
    """On one line, so that a name with a line break in it cannot pose as another row."""
    return Text(one_line(text(value).plain, longest), style)
