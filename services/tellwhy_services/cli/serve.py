import signal
from functools import partial

import click

from tellwhy_services.cli.options import config_option, config_path
from tellwhy_services.settings import load_settings


@click.command()
@click.option("--only", type=click.Choice(["gateway", "inspector"]), help="Run one of the two.")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="How many processes run the gateway.",
)
@config_option
def command(only: str | None, workers: int) -> None:
    """Run the gateway and the inspector until SIGTERM or Ctrl-C.

    Requests in flight then get gateway.grace_s to finish, and all that is waiting is stored.
    It exits 1 if something could not be stored. SIGHUP reloads the config.
    """
    # The import takes a second, and the config is read only after it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from tellwhy_services.serving.server import serve

    if not serve(partial(load_settings, config_path()), only, workers):
        raise SystemExit(1)
