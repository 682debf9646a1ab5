"""The linter installs alone, and `tellwhy lint` is the same command."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from click.testing import CliRunner

from tellwhy_services.cli import main
from tests.lint.projects import A_502

REPOSITORY = Path(__file__).parents[2]
PACKAGE = tomllib.loads((REPOSITORY / "lint_rules/pyproject.toml").read_text())["project"]


def modules(package):
    return {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in package["dependencies"]}


def test_the_command_loads_only_what_its_package_declares(project):
    module, function = PACKAGE["scripts"]["tellwhy-lint"].split(":")
    program = f"""
import atexit, sys
before = set(sys.modules)
atexit.register(lambda: print(*{{name.split(".")[0] for name in sys.modules.keys() - before}}))
from {module} import {function}
{function}()
"""
    project.write({"a.py": A_502})
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "a.py:1:1: TW001" in done.stdout) == (1, True)
    loaded = {name for name in done.stdout.splitlines()[-1].split() if name[0] != "_"}
    # msgspec and pathspec use typing_extensions if it is there.
    assert loaded - sys.stdlib_module_names - {"typing_extensions"} == {
        "tellwhy_lint",
        *modules(PACKAGE),
    }


def test_the_hook_and_the_whole_product_install_the_same_dependencies():
    hook = re.findall(r"(?m)^    - (.+)$", (REPOSITORY / ".pre-commit-hooks.yaml").read_text())
    assert hook == ["--no-deps", "./lint_rules", *PACKAGE["dependencies"]]
    whole = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert modules(PACKAGE) <= modules(whole)


def test_as_a_subcommand_it_takes_the_config_before_or_after_its_name(project):
    project.write({"a.py": A_502, "lax.toml": '[lint]\nignore = ["TW001"]', "bad.toml": "[lint"})
    lines = ("lint", "lint --config lax.toml", "--config lax.toml lint", "--config bad.toml lint")
    assert [CliRunner().invoke(main, line).exit_code for line in lines] == [1, 0, 0, 2]
