"""The `tellwhy` command. Each subcommand's module loads only when it runs."""

import atexit
import gc
import io
import sys
from importlib import import_module

import click

from tellwhy._internal import printable
from tellwhy_services.cli.options import config_option
from tellwhy_services.errors import TellwhyError

# A command lives in the module of its name, as `command`. The summaries stand here so that
# `--help` loads none of them.
SECTIONS = {
    "Run the gateway": {
        "demo": "Replay an incident through the real services.",
        "init": "Write a commented tellwhy.toml.",
        "serve": "Run the gateway and the inspector.",
        "accounts": "Add, import, change and list customers' accounts.",
        "doctor": "Check the config, the store, each connection and each sink.",
        "store": "Back up or copy the store.",
    },
    "Find out why": {
        "explain": "Tell one request's whole story.",
        "failures": "List recent failures.",
        "incidents": "List, show and replay trouble with connections and models.",
        "dark": "List accounts that cannot get what they keep asking for.",
        "connections": "Show each upstream's health and what to check.",
        "diagnose": "Read a provider's error as the gateway would.",
        "unrecognised": "List upstream errors that no rule knows, with a rule to paste.",
        "import": "Load OTLP/JSON files into the store.",
        "events": "Print the analytics events.",
        "sinks": "Show, test and replay event delivery.",
    },
    "Call a gateway": {
        "worker": "Send one prompt or a file of jobs.",
        "health": "Show the warning about recent failures, if there is one.",
        "hook": "Show that warning when Claude Code starts.",
    },
    "Keep it fixed": {
        "lint": "Check source code against the guardrails.",
        "audit": "Check recorded logs and traces against the same promises.",
    },
}


class _Refusal(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in SECTIONS.values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = "import_" if cmd_name == "import" else cmd_name
        command: click.Command = import_module(f"{__name__}.{module}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in section.items()])

    def invoke(self, ctx: click.Context) -> object:
        # Otherwise a short command spends a quarter of its time collecting imported modules.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except TellwhyError as error:
            from tellwhy import scrub

            raise _Refusal(printable(scrub(str(error)))) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tellwhy")
@config_option
def main() -> None:
    """Classify a failed LLM request once, and tell everyone the same true sentence.

    Commands exit 0 when all is fine, 1 for a finding or a failed job, and 2 for bad usage or
    config.
    """
    # A terminal that cannot show a character gets an escape, and no traceback.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
