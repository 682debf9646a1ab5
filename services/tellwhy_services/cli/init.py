import json
from importlib import resources
from urllib.parse import urlsplit

import click
from jinja2 import Environment
from pydantic import ValidationError

from tellwhy_services.cli.options import config_option, config_path
from tellwhy_services.errors import InputError
from tellwhy_services.settings import DEFAULT_PATH
from tellwhy_services.settings.gateway import OPTIONAL_PROTOCOLS, ConnectionSection

_DEFAULT_BASE_URL = "http://127.0.0.1:8080/v1"
_NEXT_STEPS = {
    "accounts": """\
Wrote {path}. Put your upstream and your product's name and links in it. Then:

  tellwhy doctor{flag}
  tellwhy accounts add "First customer"{flag}
  tellwhy serve{flag}

If your customers already have keys, load them with `tellwhy accounts import`.""",
    "in front": """\
Wrote {path}. Put your product's name and links in it. Then:

  tellwhy doctor{flag}
  tellwhy serve{flag}

Send your customers' requests to http://127.0.0.1:8787/v1. Their keys stay as they are.
To see them under their names and your own ids, use `tellwhy accounts import`.""",
    "inspector": """\
Wrote {path}. Start the inspector with:

  tellwhy serve --only inspector{flag}

Give your services OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318, and open that address.""",
}


@click.command()
@click.option(
    "--base-url", metavar="URL", help=f"The upstream's API.  [default: {_DEFAULT_BASE_URL}]"
)
@click.option("--api-key-env", metavar="VAR", help="The variable that holds the upstream's key.")
@click.option(
    "--in-front-of",
    metavar="URL",
    help="A gateway that you already run, such as LiteLLM. Your customers' keys go on to it.",
)
@click.option(
    "--only",
    type=click.Choice(["inspector"]),
    help="Run no gateway, and learn of requests from your services' traces.",
)
@config_option
def command(
    base_url: str | None, api_key_env: str | None, in_front_of: str | None, only: str | None
) -> None:
    """Write a commented tellwhy.toml. A file that exists is never replaced.

    \b
    Examples:
      tellwhy init --base-url https://openrouter.ai/api/v1 --api-key-env OPENROUTER_API_KEY
      tellwhy init --in-front-of http://127.0.0.1:4000
      tellwhy init --only inspector
    """
    if sum(given is not None for given in (base_url or api_key_env, in_front_of, only)) > 1:
        raise InputError(
            "Choose one set-up: --base-url with --api-key-env, --in-front-of, or --only inspector."
        )
    if only:
        set_up, connection = "inspector", None
    elif in_front_of is not None:
        set_up, connection = "in front", _their_gateway(in_front_of)
    else:
        url = _DEFAULT_BASE_URL if base_url is None else base_url
        set_up, connection = "accounts", _connection("--base-url", url, api_key_env)

    path, text = config_path() or DEFAULT_PATH, _starter(connection)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists. Edit it, or name another file with --config.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    flag = f" --config {path}" if config_path() else ""
    click.echo(_NEXT_STEPS[set_up].format(path=path, flag=flag))


def _their_gateway(url: str) -> ConnectionSection:
    connection = _connection("--in-front-of", url, None)
    parts = urlsplit(connection.base_url)
    # LiteLLM's own manual gives its address without the /v1.
    base_url = parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()
    return connection.model_copy(update={"base_url": base_url, "forward_keys": True})


def _connection(url_flag: str, url: str, api_key_env: str | None) -> ConnectionSection:
    try:
        return ConnectionSection(name="main", base_url=url, api_key_env=api_key_env)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = url_flag if problem["loc"][0] == "base_url" else "--api-key-env"
        raise InputError(f"{flag}: {problem['msg'].removeprefix('Value error, ')}.") from None


def _starter(connection: ConnectionSection | None) -> str:
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    source = resources.files("tellwhy_services.settings") / "starter.toml.jinja"
    template = environment.from_string(source.read_text(encoding="utf-8"))
    return template.render(connection=connection, protocols=OPTIONAL_PROTOCOLS)
