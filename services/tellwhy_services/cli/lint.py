"""`tellwhy lint`."""

import textwrap
from collections import Counter
from functools import cache
from pathlib import Path

import click
from msgspec.structs import replace

from tellwhy._internal import one_line
from tellwhy_lint import baseline
from tellwhy_lint.config import load_settings, suggestion
from tellwhy_lint.findings import ConfigError, Finding, LintError
from tellwhy_lint.formats import FORMATS, render, render_statistics
from tellwhy_lint.rules import RULES
from tellwhy_lint.run import Result, check, resolve_targets
from tellwhy_lint.settings import Settings
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.errors import InputError, SetupError

# From this many findings on, nobody fixes them all before turning the gate on.
_LONG_RUN = 20


def _explain(ctx: click.Context, _: click.Parameter, given: str | None) -> None:
    if given is None:
        return
    rule = next((r for r in RULES.values() if given.lower() in (r.code.lower(), r.name)), None)
    if rule is None:
        raise InputError(f"There is no rule `{given}`. {suggestion(given, RULES)}")
    click.secho(f"{rule.code} {rule.name}", bold=True)
    click.echo(f"\n{rule.summary}\n\nWhy: {rule.why}\nInstead: {rule.instead}")
    if rule.is_opt_in:
        click.echo(f'It is off until you choose it, with `extend_select = ["{rule.code}"]`.')
    for title, example in (("Bad", rule.bad), ("Good", rule.good)):
        click.echo(f"\n{title}:\n{textwrap.indent(example, '    ').rstrip()}")
    ctx.exit()


def _codes(ctx: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return ",".join(given).replace(",", " ").split()


@click.command("lint")
@click.argument("paths", nargs=-1, type=click.Path(readable=False, path_type=Path))
@click.option("--output-format", type=click.Choice(FORMATS), default="text", help="[default: text]")
@json_option
@click.option("--select", metavar="CODES", multiple=True, callback=_codes, help="Only these rules.")
@click.option(
    "--extend-select", metavar="CODES", multiple=True, callback=_codes, help="These rules too."
)
@click.option("--ignore", metavar="CODES", multiple=True, callback=_codes, help="Not these rules.")
@click.option("--statistics", is_flag=True, help="Count the findings of each rule, and list none.")
@click.option(
    "--explain",
    metavar="CODE",
    callback=_explain,
    expose_value=False,
    help="Describe a rule, with a bad and a good example.",
)
@click.option(
    "--baseline",
    "baseline_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"Findings to let pass.  [default: {baseline.DEFAULT_NAME}, if it exists]",
)
@click.option("--write-baseline", is_flag=True, help="Accept today's findings into the baseline.")
@click.option("--force-exclude", is_flag=True, help="Skip excluded files even if they are named.")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="[default: .tellwhy_cache in the project]",
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
@config_option
def command(
    paths: tuple[Path, ...],
    output_format: str,
    as_json: bool,
    select: list[str],
    extend_select: list[str],
    ignore: list[str],
    statistics: bool,
    baseline_file: Path | None,
    write_baseline: bool,
    force_exclude: bool,
    cache_dir: Path | None,
    no_cache: bool,
) -> None:
    """Check Python, TypeScript and JavaScript against the guardrails.

    PATHS are files or folders; the default is the current folder. The code is parsed, never run.
    """
    output_format = "json" if as_json else output_format
    if statistics and output_format not in ("text", "json"):
        raise InputError(f"--statistics has no {output_format} format. Choose text or json.")
    try:
        targets = resolve_targets(paths)
        settings = load_settings(
            targets, config_path(), select=select, extend_select=extend_select, ignore=ignore
        )
        file = baseline_file or Path(settings.root, baseline.DEFAULT_NAME)
        is_expected = baseline_file is not None and not write_baseline
        known = baseline.read_baseline(file) if is_expected or file.exists() else Counter()
        cache_folder = None if no_cache else cache_dir or Path(settings.root, ".tellwhy_cache")
        result = check(targets, settings, cache_folder=cache_folder, force_exclude=force_exclude)
        if write_baseline:
            known = baseline.write_baseline(file, result, settings)
            _note(f"Wrote {_count(known.total(), 'finding')} to {_shown(str(file))}.")
    except ConfigError as error:
        raise SetupError(str(error)) from None
    except LintError as error:
        raise InputError(str(error)) from None
    new, fixed = baseline.subtract(known, result, settings)
    _report(new, settings, output_format, statistics)
    _sum_up(result, len(new), fixed)
    if len(new) >= _LONG_RUN and not file.exists():
        _note("To see which rules they come from, add --statistics.")
        _note(
            "To adopt the gate today, run this again with --write-baseline and commit "
            f"{_shown(str(file))}. From then on, only new findings fail."
        )
    click.get_current_context().exit(1 if new else 0)


def _report(
    findings: list[Finding], settings: Settings, output_format: str, statistics: bool
) -> None:
    rules = [*RULES.values(), *(rule.description for rule in settings.custom_rules)]
    name_of = cache(_shown)

    def named(finding: Finding) -> Finding:
        calls = tuple(map(named, finding.calls))
        return replace(finding, filename=name_of(finding.filename), calls=calls)

    if statistics:
        text = render_statistics(findings, output_format, rules=rules)
    else:
        text = render(list(map(named, findings)), output_format, rules=rules, tool="tellwhy lint")
    if text:
        click.echo(text)


def _sum_up(result: Result, new: int, fixed: int) -> None:
    for path, warning in sorted(result.warnings.items()):
        _note(f"warning: {_shown(path)}: {warning}.")
    if fixed:
        _note(f"{_count(fixed, 'finding')} of the baseline no longer found: run --write-baseline.")
    if not result.checked:
        _note("warning: there are no Python, TypeScript or JavaScript files to check.")
    accepted = len(result.findings) - new
    besides = f", besides {accepted} in the baseline" if accepted else ""
    found = _count(new, "finding") if new else "No findings"
    _note(f"{found} in {_count(len(result.checked), 'file')}{besides}.")


def _shown(path: str) -> str:
    file, here = Path(path), Path.cwd()
    return (file.relative_to(here) if file.is_relative_to(here) else file).as_posix()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _note(text: str) -> None:
    click.echo(one_line(text), err=True)
