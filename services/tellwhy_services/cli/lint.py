"""`tellwhy lint`: the `tellwhy-lint` command, which here also takes `tellwhy --config FILE`."""

import click

from tellwhy_lint.cli import main
from tellwhy_services.cli.options import config_path


@click.command("lint", params=main.params, help=main.help)
@click.pass_context
def command(ctx: click.Context, /, **options: object) -> None:
    ctx.invoke(main, **options | {"config": options["config"] or config_path()})
