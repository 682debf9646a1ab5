import re
from dataclasses import asdict
from email.parser import BytesHeaderParser
from typing import BinaryIO

import click

from tellwhy import diagnose
from tellwhy._internal import Evidence, failure_from_evidence
from tellwhy_services.advice import what_to_check
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.errors import InputError
from tellwhy_services.settings import Settings, load_settings

_MAX_BYTES = 32 << 20
_BASES = {
    "field": "a code or a field",
    "wording": "the wording",
    "status": "the status alone, so this is a guess",
    "conflict": "signs that disagree, so this is a guess",
}
_HEAD = re.compile(rb"(?:\xef\xbb\xbf)?\s*HTTP/[\d.]+ (\d{3}).*\n((?:[^\r\n].*\n?)*)(?:\r?\n)?")


@click.command()
@click.argument("words", metavar="[STATUS [BODY]]", nargs=-1)
@click.option("--file", type=click.File("rb"), default="-", help="Read this, not standard input.")
@click.option("--replay", is_flag=True, help="Show how the present rules would read stored errors.")
@click.option("--since", metavar="WHEN", help="With --replay: such as 15m, 7d or 2026-03-01T09:30.")
@json_option
@config_option
def command(
    words: tuple[str, ...], file: BinaryIO, replay: bool, since: str | None, as_json: bool
) -> None:
    """Read a provider's error as the gateway would, with the config's own rules.

    \b
    Examples:
      tellwhy diagnose 403 '{"error": {"message": "Key limit exceeded"}}'
      tellwhy diagnose 429 < body.json
      curl -si https://... | tellwhy diagnose
      tellwhy diagnose --replay --since 7d
    """
    if replay and words:
        raise click.UsageError("--replay reads the store, so it takes no status or body.")
    if replay:
        _replay(since, as_json)
        return
    if since:
        raise click.UsageError("--since needs --replay.")
    settings = load_settings(config_path(), required=False)
    status, body, headers = _response(words, file)
    diagnosis = diagnose(status, body, headers, rules=settings.diagnosis.as_rules())
    if diagnosis is None:
        click.echo("null" if as_json else "This is a success.")
        return
    own = _customer_answer(Evidence("provider", diagnosis, status, "own"), settings)
    shared = _customer_answer(Evidence("provider", diagnosis, status, "shared"), settings)
    forwarded = _customer_answer(
        Evidence("provider", diagnosis, status, "forwarded", router=True), settings
    )
    advice = what_to_check(diagnosis.reason)
    if as_json:
        customer = {"own_key": own, "shared_key": shared, "forwarded_key": forwarded}
        output.print_json(asdict(diagnosis) | {"what_to_check": advice, "customer": customer})
        return
    wait = diagnosis.retry_after
    told = {"Customer": own} if own == shared else {"Own key": own, "Shared key": shared}
    if forwarded != own:
        told["Forwarded key"] = forwarded
    output.print_fields(
        [
            ("Cause", output.text(f"{diagnosis.cause} ({diagnosis.reason})", "bold")),
            ("Reaches", diagnosis.scope),
            ("Wait", None if wait is None else f"{wait:g} s"),
            ("Rule", diagnosis.rule),
            ("Rests on", _BASES.get(diagnosis.basis or "")),
            ("Relayed", "by a gateway, from a provider behind it" if diagnosis.relayed else None),
            ("Detail", diagnosis.detail),
            ("Check", advice),
            *((who, "{status} {code}: {sentence}".format(**it)) for who, it in told.items()),
        ]
    )


def _replay(since: str | None, as_json: bool) -> None:
    # Reading one pasted error needs no database.
    from tellwhy_services.cli.unrecognised import print_group, start_of
    from tellwhy_services.queries import views
    from tellwhy_services.queries.unrecognised import list_changes
    from tellwhy_services.store import open_store

    settings = load_settings(config_path())
    with open_store(settings) as store:
        total, changes = list_changes(store, settings.diagnosis.as_rules(), since=start_of(since))
    if as_json:
        output.print_json(views.as_json(changes))
        return
    for change in changes:
        now = f"{change.new_reason} ({change.new_cause}), by the rule {change.new_rule}"
        print_group(change, ("Was", change.reason), ("Would be", now))
        click.echo()
    changed = sum(change.count for change in changes)
    click.echo(f"{changed:,} of {total:,} stored errors would be read differently.")


def _response(words: tuple[str, ...], file: BinaryIO) -> tuple[int, bytes, dict[str, str]]:
    status = None
    if words and re.fullmatch(r"[1-5]\d\d", words[0]):
        status, words = int(words[0]), words[1:]
    if words and words != ("-",):
        body = " ".join(words).encode(errors="replace")
    elif status and file.isatty():
        body = b""
    elif len(body := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise InputError(f"The response is over {_MAX_BYTES >> 20} MiB.")
    head, end = None, 0
    # curl also prints the heads of a proxy's tunnel, of `100 Continue` and of redirects.
    while later := _HEAD.match(body, end):
        head, end, status = later, later.end(), int(later[1])
    fields = BytesHeaderParser().parsebytes(head[2]).items() if head else []
    headers = {name: str(value) for name, value in fields}
    if status is None:
        raise InputError(
            "There is no status. Put it first, as in `tellwhy diagnose 429 BODY`, or give the "
            "output of `curl -i`, as UTF-8."
        )
    return status, body[end:], headers


def _customer_answer(evidence: Evidence, settings: Settings) -> dict[str, object]:
    failure = failure_from_evidence(evidence, catalogue=settings.wording())
    return {"status": failure.status, "code": failure.code, "sentence": failure.sentence}
