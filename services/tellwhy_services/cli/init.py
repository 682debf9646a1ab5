import json
from importlib import resources
from string import Template

import click
from pydantic import ValidationError

from tellwhy_services.cli.options import config_option, config_path
from tellwhy_services.errors import SetupError
from tellwhy_services.settings import DEFAULT_PATH
from tellwhy_services.settings.gateway import ConnectionSection

_NEXT_STEPS = """\
Wrote {path}. Put your upstream and your product's name and links in it. Then:

  tellwhy doctor{flag}
  tellwhy accounts add "First customer"{flag}
  tellwhy serve{flag}"""


@click.command()
@click.option(
    "--base-url",
    metavar="URL",
    default="http://127.0.0.1:8080/v1",
    show_default=True,
    help="The OpenAI-compatible upstream.",
)
@click.option("--api-key-env", metavar="VAR", help="The variable that holds the upstream's key.")
@config_option
def command(base_url: str, api_key_env: str | None) -> None:
    """Write a commented tellwhy.toml. A file that exists is never replaced.

    \b
    Example:
      tellwhy init --base-url https://openrouter.ai/api/v1 --api-key-env OPENROUTER_API_KEY
    """
    path = config_path() or DEFAULT_PATH
    text = _starter(base_url, api_key_env)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise SetupError(f"{path} exists. Edit it, or name another file with --config.") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from None
    click.echo(_NEXT_STEPS.format(path=path, flag=f" --config {path}" if config_path() else ""))


def _starter(base_url: str, api_key_env: str | None) -> str:
    try:
        upstream = ConnectionSection(name="main", base_url=base_url, api_key_env=api_key_env)
    except ValidationError as error:
        mistake = error.errors()[0]
        flag = str(mistake["loc"][0]).replace("_", "-")
        raise SetupError(f"--{flag}: {mistake['msg'].removeprefix('Value error, ')}.") from None
    key_line = f'api_key_env = "{upstream.api_key_env or "UPSTREAM_API_KEY"}"'
    starter = resources.files("tellwhy_services.settings") / "starter.toml"
    return Template(starter.read_text(encoding="utf-8")).substitute(
        base_url=json.dumps(upstream.base_url, ensure_ascii=False),
        api_key_env=key_line if upstream.api_key_env else f"# {key_line}",
    )
