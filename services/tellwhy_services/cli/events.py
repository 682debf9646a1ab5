import inspect
import json
import sys
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from importlib import import_module
from typing import Any

import click
import msgspec

from tellwhy import Event
from tellwhy._internal import one_line
from tellwhy_services.cli import output
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.errors import InputError, NotFound, StoreUnavailable
from tellwhy_services.queries import formatting
from tellwhy_services.settings import load_settings
from tellwhy_services.store import Store, open_store
from tellwhy_services.store.events import (
    Selection,
    WireEvent,
    cursor_before_last,
    cursor_of,
    read_pages,
)
from tellwhy_services.times import from_iso

_POLL_S = 0.25
# Importing a module declares its events.
_OUR_EVENTS = [
    f"tellwhy_services.{name}"
    for name in ("alerts.events", "delivery.operations", "delivery.watchdog")
]


@click.group(invoke_without_command=True)
@click.option("--follow", "-f", is_flag=True, help="Go on printing events as they are stored.")
@click.option("--event", "names", multiple=True, metavar="NAME", help="Only events of this name.")
@click.option("--account", metavar="ID", help="Only this account's events.")
@click.option("--since", type=Duration(), help="Only events of the last 90s, 15m, 2h, 7d...")
@click.option("--after", metavar="EVENT_ID", help="Start after this event.")
@click.option("--limit", type=click.IntRange(min=0), help="Start with only the newest so many.")
@json_option
@config_option
@click.pass_context
def command(
    context: click.Context,
    follow: bool,
    names: tuple[str, ...],
    account: str | None,
    since: timedelta | None,
    after: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """Print the analytics events, oldest first, one a line."""
    if context.invoked_subcommand:
        return
    start = None if since is None else time.time() - since.total_seconds()
    selection = Selection(names, account, start)
    line_of = json.dumps if as_json else _in_words
    printed = False
    with open_store(load_settings(config_path())) as store:
        cursor = _first_cursor(store, selection, after, limit)
        try:
            for events in _batches(store, cursor, selection, follow):
                click.echo("\n".join(map(line_of, events)))
                printed = True
        except KeyboardInterrupt:
            context.exit(0 if follow else 130)
    if not printed and not as_json:
        click.echo(
            "No stored event matches." if selection != Selection() else "No events.", err=True
        )


@command.command()
@click.argument("name", required=False)
@click.option(
    "--import", "modules", multiple=True, metavar="MODULE", help="Add this module's own events."
)
@json_option
@config_option
def schema(name: str | None, modules: tuple[str, ...], as_json: bool) -> None:
    """Print one event's JSON Schema, or an object that holds each event's under its name."""
    sys.path.insert(0, "")
    for module in (*_OUR_EVENTS, *modules):
        try:
            import_module(module)
        except (ImportError, TypeError, ValueError, SyntaxError) as error:
            raise InputError(
                f"--import {module}: {error}. Name a module as Python would, like myapp.events."
            ) from None
    declared = Event.declared_types()
    if name is None:
        output.print_json({name: _json_schema(event) for name, event in declared.items()})
    elif name in declared:
        output.print_json(_json_schema(declared[name]))
    else:
        raise NotFound(
            f'No event is named "{name}". These are: {", ".join(declared)}. '
            "For your own, add --import MODULE."
        )


def _first_cursor(store: Store, selection: Selection, after: str | None, limit: int | None) -> int:
    cursor = 0 if after is None else cursor_of(store, after.strip())
    if cursor is None:
        raise NotFound(
            "--after: no stored event has that id. If retention has removed it, use --since."
        )
    return cursor if limit is None else max(cursor, cursor_before_last(store, limit, selection))


def _batches(
    store: Store, cursor: int, selection: Selection, follow: bool
) -> Iterator[list[WireEvent]]:
    away = False
    while True:
        try:
            for page in read_pages(store, cursor, selection):
                cursor, away = page.cursor, False
                if page.events:
                    yield page.events
        except StoreUnavailable as error:
            if not follow:
                raise
            if not away:
                output.console(stderr=True).print(output.text(f"{error} Waiting for it."))
            away = True
        if not follow:
            return
        time.sleep(_POLL_S)


def _in_words(event: WireEvent) -> str:
    values = (f"{name}: {value}" for name, value in formatting.properties(event["properties"]))
    request = f"(req {event['request_id']})" if event["request_id"] else None
    when = formatting.date_and_time(from_iso(event["time"]))
    parts = (when, event["event"], event["account_id"], *values, request)
    return "  ".join(one_line(part) for part in parts if part)


def _json_schema(event: type[Event]) -> dict[str, Any]:
    """The JSON Schema of one event's whole record."""
    (reference,), definitions = msgspec.json.schema_components([event])
    own = definitions.pop(reference["$ref"].rpartition("/")[2])
    record = {
        "id": {"type": "string", "format": "uuid"},
        "event": {"const": event.event_name},
        "time": {"type": "string", "format": "date-time"},
        "account_id": {"type": ["string", "null"]},
        "request_id": {"type": ["string", "null"]},
        "properties": _exactly(own["properties"]),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": event.event_name,
        "description": inspect.cleandoc(event.__doc__ or ""),
        **_exactly(record),
        **({"$defs": definitions} if definitions else {}),
    }


def _exactly(properties: Mapping[str, object]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
