import time
from contextlib import ExitStack

import click
from rich.progress import Progress

from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.delivery import by_hand
from tellwhy_services.delivery.opening import open_sink
from tellwhy_services.delivery.places import make_due
from tellwhy_services.delivery.sink import SinkFault
from tellwhy_services.delivery.status import SinkStatus, sink_status
from tellwhy_services.errors import SetupError
from tellwhy_services.settings import Settings, load_settings
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import open_store
from tellwhy_services.store.events import Selection, backlog
from tellwhy_services.times import from_iso, in_words, parse_duration

_NO_SINKS = "The config has no sinks. Add an [[analytics.sinks]] table."
_STYLES = {"up_to_date": output.GOOD, "behind": output.WARN}


class _Moment(click.ParamType[float]):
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
        found = [sink_status(store, section) for section in settings.analytics.sinks]
    if as_json:
        output.print_json([status.as_json() for status in found])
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
        outcomes = [by_hand.send_test_event(section, sink) for section, sink in sinks]
    if as_json:
        output.print_json([outcome._asdict() for outcome in outcomes])
    else:
        for outcome in outcomes:
            _print_outcome(outcome)
    raise SystemExit(not all(outcome.ok for outcome in outcomes))


@command.command()
@click.argument("name")
@click.option("--since", type=_Moment(), required=True, help="Like 2h, or 2026-03-01T09:30Z.")
@click.option("--until", type=_Moment(), help="The end, which is left out.  [default: now]")
@json_option
@config_option
def replay(name: str, since: float, until: float | None, as_json: bool) -> None:
    """Send the stored events of a time range to a sink again, under the same ids."""
    if until is not None and until <= since:
        raise SetupError("--until must be later than --since, as in --since 2h --until 1h.")
    settings = load_settings(config_path())
    section = _named(settings, name)
    selection = Selection(section.wanted_events, since=since, until=until or time.time())
    console, sent, fault = output.console(stderr=True), 0, None
    with (
        open_store(settings) as store,
        open_sink(settings, section) as sink,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("Sending", total=(total := backlog(store, 0, selection).size))
        try:
            for events in by_hand.replay(store, sink, selection):
                progress.update(task, completed=(sent := sent + len(events)))
        except SinkFault as error:
            fault = error
    detail = f"Events sent again: {sent} of {total}. {fault.problem if fault else ''}".strip()
    outcome = by_hand.Outcome(section.id, not fault, detail, fault.advice if fault else None)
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
        make_due(store, section.id)
        status = sink_status(store, section)
    if as_json:
        output.print_json(status.as_json())
    else:
        click.echo(f"{section.id} is due. A running `tellwhy serve` tries it within a second.")


@command.command()
@click.argument("name")
@json_option
@config_option
def skip(name: str, as_json: bool) -> None:
    """Pass over the one event that a sink keeps refusing. It stays in the store."""
    settings = load_settings(config_path())
    section = _named(settings, name)
    with open_store(settings) as store:
        event = by_hand.skip_stuck_event(store, section)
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
    raise SetupError(f'"{name}" names {"several sinks" if found else "no sink"}. Choose: {names}.')


def _print_outcome(outcome: by_hand.Outcome) -> None:
    detail = output.text(outcome.detail, output.GOOD if outcome.ok else output.BAD)
    output.console().print(output.text(outcome.name, "bold"), detail)
    if outcome.advice:
        output.print_fields([("  What to do", outcome.advice)])


def _print_status(status: SinkStatus) -> None:
    def ago(moment: float | None) -> str | None:
        return f"{in_words(time.time() - moment)} ago" if moment else None

    place, waiting, next_at = status.place, status.backlog, status.next_attempt_at
    state = output.text(status.state.replace("_", " "), _STYLES.get(status.state, output.BAD))
    output.console().print(output.text(status.section.id, "bold"), state)
    oldest = f", the oldest from {ago(waiting.oldest_at)}" if waiting.size else ""
    output.print_fields(
        [
            ("  Sends to", status.destination),
            ("  Backlog", f"{waiting.size}{oldest}"),
            ("  Last delivery", ago(place.last_delivered_at) or "never"),
            (
                "  Last error",
                place.last_error and f"{ago(place.last_error_at)}: {place.last_error}",
            ),
            ("  Next attempt", next_at and f"in {in_words(next_at - time.time())}"),
        ]
    )
