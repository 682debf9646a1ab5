import time
from contextlib import ExitStack
from functools import partial

import click
from rich.progress import Progress

from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.delivery import operations
from tellwhy_services.delivery.opening import open_sink
from tellwhy_services.delivery.sink import SinkError
from tellwhy_services.errors import InputError, NotFound, SetupError
from tellwhy_services.queries import formatting, views
from tellwhy_services.queries.sinks import list_sinks, sink_status
from tellwhy_services.settings import Settings, load_settings
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import open_store
from tellwhy_services.store.sinks import make_due
from tellwhy_services.times import from_iso, in_words, parse_duration

_NO_SINKS = "The config has no sinks. Add an [[analytics.sinks]] table."
_STYLES = {"up_to_date": output.GOOD, "behind": output.WARN}


class _TimeArgument(click.ParamType[float]):
    """A span back from now, or a date and time. One without a zone is in UTC."""

    name = "when"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip()
        try:
            if "-" not in text:
                return time.time() - parse_duration(text).total_seconds()
            return from_iso(text.upper())
        except ValueError:
            self.fail(f"{text!r} is no time. Write it like 2h or 2026-03-01T09:30Z.", param, ctx)


@click.group(invoke_without_command=True)
@json_option
@config_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show each sink's backlog and last error. Elsewhere, the start of a NAME is enough."""
    if context.invoked_subcommand:
        return
    settings = load_settings(config_path())
    with open_store(settings) as store:
        found = list_sinks(settings, store)
    if as_json:
        output.print_json(views.as_json(found))
        return
    for status in found:
        _print_status(status)
    if not found:
        click.echo(_NO_SINKS)


@command.command()
@click.argument("name", required=False)
@json_option
@config_option
def test(name: str | None, as_json: bool) -> None:
    """Send a sink_test event to one sink, or to each. Exits 1 if one does not take it."""
    settings = load_settings(config_path())
    if not (sections := [_named(settings, name)] if name else settings.analytics.sinks):
        raise SetupError(_NO_SINKS)
    with ExitStack() as stack:
        sinks = [(each, stack.enter_context(open_sink(settings, each))) for each in sections]
        outcomes = [operations.send_test_event(section, sink) for section, sink in sinks]
    if mended := [each for each, outcome in zip(sections, outcomes, strict=True) if outcome.ok]:
        with open_store(settings) as store:
            for section in mended:
                make_due(store, section)
    if as_json:
        output.print_json([outcome._asdict() for outcome in outcomes])
    else:
        for outcome in outcomes:
            _print_outcome(outcome)
    raise SystemExit(not all(outcome.ok for outcome in outcomes))


@command.command()
@click.argument("name")
@click.option("--since", type=_TimeArgument(), help="Like 2h, or 2026-03-01T09:30Z.")
@click.option("--until", type=_TimeArgument(), help="The end, which is left out.  [default: now]")
@click.option("--set-aside", is_flag=True, help="Send the events that the sink has refused.")
@json_option
@config_option
def replay(
    name: str, since: float | None, until: float | None, set_aside: bool, as_json: bool
) -> None:
    """Send a sink the events of a time range, or those set aside, again under the same ids."""
    if set_aside == (since is not None) or (set_aside and until):
        raise InputError("Give either --since, as in --since 2h, or --set-aside.")
    if since is not None and until is not None and until <= since:
        raise InputError("--until must be later than --since, as in --since 2h --until 1h.")
    settings = load_settings(config_path())
    section, end = _named(settings, name), until or time.time()
    console, sent, failure = output.console(stderr=True), 0, None
    with (
        open_store(settings) as store,
        open_sink(settings, section) as sink,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        if since is None:
            pages = partial(operations.set_aside_pages, store, section)
        else:
            pages = partial(operations.stored_pages, store, section, since, end, sink.batch_size)
        task = progress.add_task("Sending", total=(total := sum(map(len, pages()))))
        try:
            for arrived in operations.replay(store, section, sink, pages()):
                progress.update(task, completed=(sent := sent + arrived))
        except SinkError as error:
            failure = error
    detail = f"Events sent again: {sent} of {total}. {failure.problem if failure else ''}".strip()
    outcome = operations.SinkResult(
        section.id, not failure, detail, failure.advice if failure else None
    )
    if as_json:
        output.print_json(outcome._asdict() | {"sent": sent, "total": total})
    else:
        _print_outcome(outcome)
    raise SystemExit(not outcome.ok)


@command.command()
@click.argument("name")
@json_option
@config_option
def resume(name: str, as_json: bool) -> None:
    """Have a failing or stopped sink tried at once."""
    settings = load_settings(config_path())
    section = _named(settings, name)
    with open_store(settings) as store:
        make_due(store, section)
        status = sink_status(store, section)
    if as_json:
        output.print_json(views.as_json(status))
    else:
        click.echo(f"{section.id} is due. A running `tellwhy serve` tries it within a second.")


@command.command()
@click.argument("name")
@json_option
@config_option
def skip(name: str, as_json: bool) -> None:
    """Set aside the one event that a sink keeps failing on, so that the rest can go."""
    settings = load_settings(config_path())
    section = _named(settings, name)
    with open_store(settings) as store:
        event = operations.skip_stuck_event(store, section)
    if as_json:
        output.print_json({"name": section.id, "skipped": event})
    else:
        words = f"{section.id} goes on without {event['event']} {event['id']} of {event['time']}."
        output.console().print(output.text(words))


def _named(settings: Settings, name: str) -> SinkSection:
    sections = settings.analytics.sinks
    exact = [section for section in sections if section.id == name]
    found = exact or [section for section in sections if name and section.id.startswith(name)]
    if len(found) == 1:
        return found[0]
    if not sections:
        raise SetupError(_NO_SINKS)
    names = ", ".join(section.id for section in found or sections)
    if found:
        raise InputError(f'"{name}" names several sinks. Choose: {names}.')
    raise NotFound(f'"{name}" names no sink. Choose: {names}.')


def _print_outcome(outcome: operations.SinkResult) -> None:
    detail = output.text(outcome.detail, output.GOOD if outcome.ok else output.BAD)
    output.console().print(output.text(f"{outcome.name}:", "bold"), detail)
    if outcome.advice:
        output.print_fields([("  What to do", outcome.advice)])


def _set_aside(sink: views.Sink) -> str | None:
    if not sink.set_aside:
        return None
    lines = [f"{one.event} {one.id}: {one.error}" for one in sink.set_aside_events[:3]]
    again = f"{sink.set_aside}. To send them again: tellwhy sinks replay {sink.name} --set-aside"
    return "\n".join([again, *lines])


def _print_status(sink: views.Sink) -> None:
    now = time.time()

    def ago(moment: float | None) -> str | None:
        return formatting.ago(moment, now) if moment else None

    state = output.text(sink.state.replace("_", " "), _STYLES.get(sink.state, output.BAD))
    output.console().print(output.text(sink.name, "bold"), state)
    oldest = f", the oldest from {ago(sink.oldest_waiting_at)}" if sink.backlog else ""
    next_at = sink.next_attempt_at
    output.print_fields(
        [
            ("  Sends to", sink.destination),
            ("  Backlog", f"{sink.backlog}{oldest}"),
            ("  Set aside", _set_aside(sink)),
            ("  Last delivery", ago(sink.last_delivered_at) or "never"),
            ("  Last error", sink.last_error and f"{ago(sink.last_error_at)}: {sink.last_error}"),
            ("  Next attempt", next_at and f"in {in_words(next_at - now)}"),
        ]
    )
