"""The manual, checked against the code."""

import re
import shlex
from pathlib import Path

import click
import pytest

import tellwhy
from tellwhy import _attributes
from tellwhy._errors.catalogue import ENTRIES
from tellwhy._errors.reasons import GatewayReason
from tellwhy_lint.config import load_settings as load_lint_settings
from tellwhy_lint.rules import RULES
from tellwhy_services.audit.checks import CHECKS
from tellwhy_services.cli import main
from tellwhy_services.settings import Settings, load_settings
from tellwhy_services.settings.base import Section
from tellwhy_services.settings.gateway import ConnectionSection

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
every_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


def page(name):
    return PAGES[ROOT / "docs" / f"{name}.md"]


def config_keys():
    for name, field in Settings.model_fields.items():
        section = ConnectionSection if name == "connections" else field.annotation
        is_table = isinstance(section, type) and issubclass(section, Section)
        yield from (f"{name}.{key}" for key in section.model_fields) if is_table else [name]


def test_every_public_name_is_documented():
    wanted = {
        "reference": [
            *config_keys(),
            *ENTRIES,
            *main.list_commands(None),
            *(value for name, value in vars(_attributes).items() if name.isupper() and value),
        ],
        "diagnosis": [*tellwhy.Reason, *tellwhy.Scope],
    }
    assert [
        name for where, names in wanted.items() for name in names if f"`{name}`" not in page(where)
    ] == []
    library = page("library") + page("telemetry")
    assert [name for name in tellwhy.__all__ if f"`{name}`" not in library] == []


def test_the_tables_say_what_the_code_does():
    for code in tellwhy.Code:
        assert f"| `{code}` | {code.status} | `{code.kind}` |" in page("reference")
    for reason in GatewayReason:
        assert f"| `{reason}` | {reason.summary}. | `{ENTRIES[reason.entry].code}` |" in page(
            "reference"
        )
    for name, entry in ENTRIES.items():
        catalogue = page("reference").partition("## Catalogue")[2]
        row = next(line for line in catalogue.splitlines() if f"`{name}`" in line)
        assert tuple(re.findall(r"`\{(\w+)\}`", row)) == entry.facts
    for rule in (*RULES.values(), *CHECKS):
        assert f"| {rule.code} | {rule.name} |" in page("lint")


def test_every_event_is_documented_with_properties_that_it_has(cli):
    schemas = cli.json("events", "schema")
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", page("events").partition("\n## ")[0], re.M))
    assert rows.keys() == schemas.keys()
    for name, properties in rows.items():
        declared = schemas[name]["properties"]["properties"]["properties"]
        assert set(re.findall(r"`(\w+)`", properties)) <= declared.keys()


def test_the_readme_lists_every_page():
    table = PAGES[ROOT / "README.md"].partition("## Manual")[2]
    assert [
        path.name for path in ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in table
    ] == []


def test_each_way_in_takes_under_ten_commands():
    ways = [part for part in page("tutorial").split("\n## ") if part.startswith("Way ")]
    assert len(ways) == 3
    for way in ways:
        commands = "".join(re.findall(r"```sh\n(.*?)```", way, re.S)).replace("\\\n", "")
        assert 0 < len(commands.splitlines()) < 10


def test_the_architecture_names_files_that_exist():
    files = [
        f"/{path.as_posix()}"
        for top in ("telemetry", "services", "lint_rules", "tests")
        for path in (ROOT / top).rglob("*.py")
    ]
    named = set(re.findall(r"`([\w/]+\.py)`", page("architecture"))) - {"rerank.py"}
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@every_page
def test_links_commands_and_configs_are_real(path, tmp_path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[path]):
        target = (path.parent / file).resolve() if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", PAGES[target], re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
            ]

    for line in re.findall(r"(?:^|`)tellwhy ([a-z][^`\n]*)(?:`|(?<![.,:])$)", PAGES[path], re.M):
        command, words = main, shlex.split(line)
        while (
            isinstance(command, click.Group) and words and words[0].islower() and words[0][0] != "-"
        ):
            command = command.get_command(None, words.pop(0))
            assert command, line
        flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line

    for toml in re.findall(r"```toml\n(.*?)```", PAGES[path], re.S):
        (tmp_path / "tellwhy.toml").write_text(toml, encoding="utf-8")
        load_settings(tmp_path / "tellwhy.toml")
        load_lint_settings([tmp_path])
