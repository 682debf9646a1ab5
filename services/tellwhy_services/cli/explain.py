import sys
import time

import click

from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.cli.story import print_requests, print_story
from tellwhy_services.queries import phrases
from tellwhy_services.queries.clues import LONGEST_TEXT
from tellwhy_services.queries.lookup import explain
from tellwhy_services.queries.views import Matches, Story, as_json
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
    pasted = stdin.read(LONGEST_TEXT + 1) if words == ("-",) else " ".join(words)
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
        return f"No request matches. {phrases.reach(found, time.time())}"
    count = f"More than {len(found.matches)}" if found.more else len(found.matches)
    return f"{count} requests match. Give the id of one."
