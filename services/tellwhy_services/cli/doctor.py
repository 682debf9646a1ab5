import click

from tellwhy import scrub
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.doctor import CheckResult, State, examine
from tellwhy_services.settings import load_settings

_STYLES = {State.OK: output.GOOD, State.WARNING: output.WARN, State.FAULT: output.BAD}


@click.command()
@json_option
@config_option
def command(as_json: bool) -> None:
    """Check the config, the store, each connection and each sink.

    It sends no prompt and no event. Run it with the environment of `tellwhy serve`. It exits 1 if
    there is a fault.
    """
    checks = list(examine(load_settings(config_path())))
    if as_json:
        output.print_json([check._replace(found=scrub(check.found))._asdict() for check in checks])
    else:
        output.print_table(("State", "What", "Found"), map(_row, checks))
    raise SystemExit(1 if any(check.state is State.FAULT for check in checks) else 0)


def _row(check: CheckResult) -> tuple[object, ...]:
    found = output.text(check.found)
    if check.what_to_do:
        found.append("\n").append(output.text(check.what_to_do, "bold"))
    return output.text(check.state, _STYLES[check.state]), check.name, found
