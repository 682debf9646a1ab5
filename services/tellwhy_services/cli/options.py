"""The flags that commands share, so that they agree."""

from datetime import timedelta
from pathlib import Path

import click

from tellwhy_services.times import parse_duration


def _remember_config(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is not None:
        ctx.meta["tellwhy.config"] = path


def config_path() -> Path | None:
    """The `--config` given before or after the command's name, if any."""
    path: Path | None = click.get_current_context().meta.get("tellwhy.config")
    return path


config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_remember_config,
    expose_value=False,
    help="The config file.  [default: tellwhy.toml]",
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


class Duration(click.ParamType[timedelta]):
    """A time span such as 90s, 15m, 2h or 7d."""

    name = "span"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> timedelta:
        try:
            return value if isinstance(value, timedelta) else parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
