import re
from dataclasses import asdict
from email.parser import BytesHeaderParser
from typing import BinaryIO

import click

from tellwhy import Diagnosis, diagnose
from tellwhy._internal import Key, Plan, entry_for, render_sentence, wait_in_words, what_to_check
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.errors import SetupError
from tellwhy_services.settings import Settings, load_settings

_MAX_BYTES = 32 << 20
_HEAD = re.compile(rb"(?:\xef\xbb\xbf)?\s*HTTP/[\d.]+ (\d{3}).*\n((?:[^\r\n].*\n?)*)(?:\r?\n)?")


@click.command()
@click.argument("words", metavar="[STATUS [BODY]]", nargs=-1)
@click.option("--file", type=click.File("rb"), default="-", help="Read this, not standard input.")
@json_option
@config_option
def command(words: tuple[str, ...], file: BinaryIO, as_json: bool) -> None:
    """Read a provider's error as the gateway would, with the config's own rules.

    \b
    Examples:
      tellwhy diagnose 403 '{"error": {"message": "Key limit exceeded"}}'
      tellwhy diagnose 429 < body.json
      curl -si https://... | tellwhy diagnose
    """
    settings = load_settings(config_path(), required=False)
    status, body, headers = _response(words, file)
    diagnosis = diagnose(status, body, headers, rules=settings.diagnosis.as_rules())
    if diagnosis is None:
        click.echo("null" if as_json else "This is a success.")
        return
    own, shared = (_told(diagnosis, settings, "own"), _told(diagnosis, settings, "shared"))
    advice = what_to_check(diagnosis.reason)
    if as_json:
        customer = {"own_key": own, "shared_key": shared}
        output.print_json(asdict(diagnosis) | {"what_to_check": advice, "customer": customer})
        return
    wait = diagnosis.retry_after
    told = {"Customer": own} if own == shared else {"Own key": own, "Shared key": shared}
    output.print_fields(
        [
            ("Cause", output.text(f"{diagnosis.cause} ({diagnosis.reason})", "bold")),
            ("Reaches", diagnosis.scope),
            ("Wait", None if wait is None else f"{wait:g} s"),
            ("Rule", diagnosis.rule),
            ("Detail", diagnosis.detail),
            ("Check", advice),
            *((who, "{status} {code}: {sentence}".format(**it)) for who, it in told.items()),
        ]
    )


def _response(words: tuple[str, ...], file: BinaryIO) -> tuple[int, bytes, dict[str, str]]:
    status = None
    if words and re.fullmatch(r"[1-5]\d\d", words[0]):
        status, words = int(words[0]), words[1:]
    if words and words != ("-",):
        body = " ".join(words).encode(errors="replace")
    elif status and file.isatty():
        body = b""
    elif len(body := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise SetupError(f"The response is over {_MAX_BYTES >> 20} MiB.")
    headers = {}
    # curl also prints the heads of a proxy's tunnel, of `100 Continue` and of redirects.
    while head := _HEAD.match(body):
        status, body = int(head[1]), body[head.end() :]
        headers = {
            name: str(value) for name, value in BytesHeaderParser().parsebytes(head[2]).items()
        }
    if status is None:
        raise SetupError(
            "There is no status. Put it first, as in `tellwhy diagnose 429 BODY`, or give the "
            "output of `curl -i`, as UTF-8."
        )
    return status, body, headers


def _told(diagnosis: Diagnosis, settings: Settings, key: Key) -> dict[str, object]:
    entry, facts = entry_for(diagnosis, key, Plan())
    words = settings.wording().word(entry, {"wait": wait_in_words(diagnosis.retry_after), **facts})
    sentence = render_sentence(words.message, words.action, words.url, None)
    return {"status": words.code.status, "code": words.code, "sentence": sentence}
