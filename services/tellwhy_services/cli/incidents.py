import time
from datetime import timedelta

import click

from tellwhy_services.cli import output
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.errors import NotFound
from tellwhy_services.queries import formatting, incidents, views
from tellwhy_services.queries.incidents import IncidentReport, IncidentSummary
from tellwhy_services.settings import Settings, load_settings
from tellwhy_services.store import Store, open_store
from tellwhy_services.times import in_words, iso

_MAX_PRINTED_ACCOUNTS = 30
_MILESTONES = {
    "opened": "opened",
    "wider": "reached another model",
    "cause": "its cause changed",
    "worse": "became much worse",
    "dark": "the connection went dark",
    "serving": "the connection served again",
    "resolved": "resolved",
}


@click.group(invoke_without_command=True)
@click.option("--open", "only_open", is_flag=True, help="Leave out those that are resolved.")
@click.option("--since", type=Duration(), help="Leave out those resolved longer ago than this.")
@json_option
@config_option
@click.pass_context
def command(
    context: click.Context, only_open: bool, since: timedelta | None, as_json: bool
) -> None:
    """List the times when a connection or a model did clearly worse than usual, open ones first."""
    if context.invoked_subcommand:
        context.meta["tellwhy.json"] = as_json
        return
    settings, now = load_settings(config_path()), time.time()
    start = 0 if since is None else now - since.total_seconds()
    with open_store(settings) as store:
        page = incidents.list_incidents(settings, store, only_open=only_open, since=start)
    _print_list(page.incidents, now, as_json=as_json)


@command.command()
@click.argument("incident_id", metavar="ID")
@json_option
@config_option
def show(incident_id: str, as_json: bool) -> None:
    """Show one incident, with each account that it harmed. The id may be a replay's."""
    settings, now = load_settings(config_path()), time.time()
    with open_store(settings) as store:
        report = _report(settings, store, incident_id, now)
    if _wants_json(as_json):
        output.print_json(views.as_json(report))
        return
    _print_incident(report, now)
    output.print_fields(
        [("  Started", iso(report.started_at))]
        + [("", f"{iso(one.time)} {_MILESTONES[one.change]}") for one in report.timeline]
    )
    if report.harmed:
        click.echo()
        output.print_table(
            ["Account", "Requests", "Last harmed", "Served since"],
            [
                (
                    one.account_name,
                    f"{one.requests:,}",
                    formatting.ago(one.last_harm_at, now),
                    "yes" if one.served_since else output.text("no", output.BAD),
                )
                for one in report.harmed[:_MAX_PRINTED_ACCOUNTS]
            ],
        )
    if (more := len(report.harmed) - _MAX_PRINTED_ACCOUNTS) > 0:
        click.echo(f"And {more:,} more. --json lists all.")


@command.command()
@json_option
@config_option
def replay(as_json: bool) -> None:
    """List what the present rules would have raised over all that is stored or imported.

    It changes nothing and sends nothing.
    """
    settings, now = load_settings(config_path()), time.time()
    with open_store(settings) as store:
        found = incidents.replay_incidents(settings, store, now)
    _print_list([incidents.summary_of(settings, one) for one in found], now, as_json=as_json)


@command.command()
@click.argument("incident_id", metavar="ID")
@click.option("--note", default="", help="What others should know, such as who is on it.")
@json_option
@config_option
def ack(incident_id: str, note: str, as_json: bool) -> None:
    """Acknowledge an incident. It still resolves by itself."""
    settings, now = load_settings(config_path()), time.time()
    with open_store(settings) as store:
        incident = incidents.acknowledge_incident(settings, store, incident_id, note, now)
    if _wants_json(as_json):
        output.print_json(views.as_json(incident))
    else:
        _print_incident(incident, now)


def _wants_json(as_json: bool) -> bool:
    return as_json or click.get_current_context().meta.get("tellwhy.json", False)


def _report(settings: Settings, store: Store, incident_id: str, now: float) -> IncidentReport:
    try:
        return incidents.incident_report(settings, store, incident_id)
    except NotFound:
        if not incidents.ID.fullmatch(incident_id):
            raise
        for one in incidents.replay_incidents(settings, store, now):
            if one.id == incident_id:
                with store.read() as db:
                    return incidents.report_of(settings, db, one)
        raise


def _print_list(listed: list[IncidentSummary], now: float, *, as_json: bool) -> None:
    if _wants_json(as_json):
        output.print_json(views.as_json(listed))
        return
    for incident in listed:
        _print_incident(incident, now)
        click.echo()
    if not listed:
        click.echo("No incidents.")


def _print_incident(one: IncidentSummary, now: float) -> None:
    place = f"{one.model} on {one.connection}" if one.model else one.connection
    if one.resolved_at:
        lasted = in_words(one.last_harm_at - one.started_at)
        state = f"lasted {lasted}, resolved {formatting.ago(one.resolved_at, now)}", output.QUIET
    else:
        state = f"open for {in_words(max(now - one.started_at, 0))}", output.BAD
    title = output.text(f"{one.id} {one.kind.replace('_', ' ')}: {place}", "bold")
    output.console().print(title, output.text(*state))
    harm = formatting.counted(one.requests, "request")
    if one.accounts:
        harm += f" of {formatting.counted(one.accounts, 'account')}"
    if one.covered:
        harm += f". A retry or a backup covered {formatting.counted(one.covered, 'failed call')}"
    note = one.acknowledged
    output.print_fields(
        [
            ("  Cause", one.summary),
            ("  Calls", _extent(one)),
            ("  Models", None if one.model else ", ".join(one.models)),
            ("  Harmed", harm),
            ("  What to check", None if one.resolved_at else one.what_to_check),
            ("  Acknowledged", note and f"{formatting.ago(note.time, now)}. {note.note}".strip()),
        ]
    )


def _extent(one: IncidentSummary) -> str:
    if one.first_output_s is None:
        usual = "" if one.usual_share is None else f", against {one.usual_share:.1%} usually"
        return f"{one.overall_share:.0%} failed{usual}"
    usual = (
        f", against {one.usual_first_output_s:.2g} s usually" if one.usual_first_output_s else ""
    )
    return f"{one.overall_share:.0%} took about {one.first_output_s:,.1f} s{usual}"
