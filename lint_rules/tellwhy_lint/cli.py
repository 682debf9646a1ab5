"""The `tellwhy-lint` command, which is also `tellwhy lint`."""

import io
import sys
import textwrap
from collections import Counter
from functools import cache, partial
from pathlib import Path

import click
from msgspec.structs import replace

from tellwhy_lint import baseline
from tellwhy_lint.config import Flags, load_settings, suggestion
from tellwhy_lint.diff import Change
from tellwhy_lint.findings import Finding, LintError
from tellwhy_lint.formats import FORMATS, one_line, render, render_statistics, version
from tellwhy_lint.project.files import Overlay
from tellwhy_lint.project.summaries import Cache
from tellwhy_lint.rules import RULES
from tellwhy_lint.run import Result, check, resolve_targets
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.parsing import MAX_FILE_BYTES

# From this many findings on, nobody fixes them all before turning the gate on.
_LONG_RUN = 20


def _explain(given: str) -> None:
    rule = next((r for r in RULES.values() if given.lower() in (r.code.lower(), r.name)), None)
    if rule is None:
        raise LintError(f"There is no rule `{given}`. {suggestion(given, RULES)}")
    click.secho(f"{rule.code} {rule.name}", bold=True)
    click.echo(f"\n{rule.summary}\n\nWhy: {rule.why}\nInstead: {rule.in_python or rule.instead}")
    if not rule.is_default:
        click.echo(f'It is off until you choose it, with `extend_select = ["{rule.code}"]`.')
    for title, example in (("Bad", rule.bad), ("Good", rule.good)):
        click.echo(f"\n{title}:\n{textwrap.indent(example, '    ').rstrip()}")


def _codes(ctx: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return ",".join(given).replace(",", " ").split()


_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_rules_option = partial(click.option, metavar="CODES", multiple=True, callback=_codes)


@click.command("tellwhy-lint", context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("paths", nargs=-1, type=click.Path(readable=False, path_type=Path))
@click.option("--output-format", type=click.Choice(FORMATS), default="text", help="[default: text]")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
@_rules_option("--select", help="Only these rules.")
@_rules_option("--extend-select", help="These rules too.")
@_rules_option("--ignore", help="Not these rules.")
@click.option("--statistics", is_flag=True, help="Count the findings of each rule, and list none.")
@click.option("--explain", metavar="CODE", help="Describe a rule, with a bad and a good example.")
@click.option("--baseline", "baseline_file", type=_FILE, help=f"[default: {baseline.DEFAULT_NAME}]")
@click.option("--write-baseline", is_flag=True, help="Accept today's findings into the baseline.")
@click.option("--diff", "base", metavar="BASE", help="Only what is new since this git revision.")
@click.option("--stdin-filename", type=_FILE, help="Check standard input as if it were this file.")
@click.option("--force-exclude", is_flag=True, help="Skip excluded files even if they are named.")
@click.option("--cache-dir", type=_FOLDER, help="[default: .tellwhy_cache in the project]")
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
@click.option("--config", type=_FILE, help="[default: the nearest tellwhy.toml or pyproject.toml]")
@click.version_option(version(), prog_name="tellwhy-lint")
def main(
    paths: tuple[Path, ...],
    output_format: str,
    as_json: bool,
    select: list[str],
    extend_select: list[str],
    ignore: list[str],
    statistics: bool,
    explain: str | None,
    baseline_file: Path | None,
    write_baseline: bool,
    base: str | None,
    stdin_filename: Path | None,
    force_exclude: bool,
    cache_dir: Path | None,
    no_cache: bool,
    config: Path | None,
) -> None:
    """Check Python, TypeScript and JavaScript against the guardrails.

    PATHS are files or folders; the default is the current folder. The code is parsed, never run.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    if explain is not None:
        _explain(explain)
        return
    output_format = "json" if as_json else output_format
    if statistics and output_format not in ("text", "json"):
        raise LintError(f"--statistics has no {output_format} format. Choose text or json.")
    if write_baseline and (base is not None or stdin_filename):
        raise LintError("--write-baseline reads the saved files. Drop --diff and --stdin-filename.")
    targets, overlay = _targets(paths, stdin_filename)
    settings = load_settings(targets, config, Flags(select, extend_select, ignore))
    change = None if base is None else Change(base, settings)
    file = baseline_file or Path(settings.root, baseline.DEFAULT_NAME)
    is_expected = baseline_file is not None and not write_baseline
    known = baseline.read_baseline(file) if is_expected or file.exists() else Counter()
    folder = None if no_cache else cache_dir or Path(settings.root, ".tellwhy_cache")
    run = partial(check, settings, Cache(folder, settings), force_exclude=force_exclude)
    result = run(targets, overlay)
    if write_baseline:
        known = baseline.write_baseline(file, result, settings)
        _note(f"Wrote {_count(known.total(), 'finding')} to {_shown(str(file))}.")
    new, fixed = baseline.subtract(known, result, settings)
    besides = {"in the baseline": len(result.findings) - len(new)}
    if change and new:
        before = run(change.old_targets(targets), change.before).findings
        brought = change.new_findings(before, result.findings).intersection(new)
        besides[f"already in {base}"] = len(new) - len(brought)
        new = [each for each in new if each in brought]
    _report(new, settings, output_format, statistics)
    _sum_up(result, len(new), fixed, besides)
    if len(new) >= _LONG_RUN and not file.exists():
        _note("To see which rules they come from, add --statistics.")
        _note(
            "To adopt the gate today, run this again with --write-baseline and commit "
            f"{_shown(str(file))}. From then on, only new findings fail."
        )
    click.get_current_context().exit(1 if new else 0)


def _targets(paths: tuple[Path, ...], stdin_name: Path | None) -> tuple[list[Path], Overlay]:
    """What to check, and the bytes that stand in for a file."""
    if stdin_name is None:
        if Path("-") in paths:
            raise LintError("Standard input needs a name. Add --stdin-filename.")
        return resolve_targets(paths), {}
    if set(paths) - {Path("-")}:
        raise LintError("--stdin-filename checks standard input, so give no other path.")
    target = stdin_name.parent.resolve() / stdin_name.name
    return [target], {target.as_posix(): sys.stdin.buffer.read(MAX_FILE_BYTES + 1)}


def _report(
    findings: list[Finding], settings: Settings, output_format: str, statistics: bool
) -> None:
    rules = [*RULES.values(), *(rule.description for rule in settings.custom_rules)]
    name_of = cache(_shown)
    if statistics:
        text = render_statistics(findings, output_format, rules=rules)
    else:
        named = [replace(each, filename=name_of(each.filename)) for each in findings]
        text = render(named, output_format, rules=rules, tool="tellwhy lint")
    if text:
        click.echo(text)


def _sum_up(result: Result, new: int, fixed: int, besides: dict[str, int]) -> None:
    for path, warning in sorted(result.warnings.items()):
        _note(f"warning: {_shown(path)}: {warning}.")
    if skipped := ", ".join(f"{count} in {name}" for name, count in result.skipped.most_common()):
        files = _count(result.skipped.total(), "source file")
        _note(f"warning: skipped {files} in other languages: {skipped}.")
    if fixed:
        _note(f"{_count(fixed, 'finding')} of the baseline no longer found: run --write-baseline.")
    if not result.checked:
        _note("warning: there are no Python, TypeScript or JavaScript files to check.")
    others = " and ".join(f"{count} {where}" for where, count in besides.items() if count)
    found = _count(new, "finding") if new else "No findings"
    _note(f"{found} in {_count(len(result.checked), 'file')}{others and f', besides {others}'}.")


def _shown(path: str) -> str:
    file, here = Path(path), Path.cwd()
    return (file.relative_to(here) if file.is_relative_to(here) else file).as_posix()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _note(text: str) -> None:
    click.echo(one_line(text), err=True)
