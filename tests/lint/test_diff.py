"""`--diff BASE`, in a real git repository."""

import subprocess
from pathlib import Path

import pytest

from tests.lint.projects import A_502

ROUTE = "from codes import DOWN\nabort(DOWN)\n"


def git(*args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    subprocess.run(["git", *identity, *args], check=True, capture_output=True)


def commit():
    git("add", "--all")
    git("commit", "--no-gpg-sign", "--message", "Change")


@pytest.fixture
def branch(project):
    git("init", "--initial-branch", "main")
    project.write({"old/a b.py": f"x = 1\n{A_502}", "route.py": ROUTE, "codes.py": "DOWN = 503\n"})
    commit()
    git("switch", "--create", "work")
    return project


def test_old_findings_may_move_to_other_lines_and_files(branch):
    assert "besides 1 already in main" in branch.run("--diff", "main").stderr
    git("mv", "old", "new")
    branch.write({"new/a b.py": f"\nx = 1\n{A_502}"})
    assert branch.found("--diff", "main") == branch.found("--diff", "main", "new") == []


def test_a_move_need_not_be_staged(branch):
    Path("old").rename("new")
    assert branch.found("--diff", "main") == branch.found("--diff", "main", "new") == []
    branch.write({"new/a b.py": f"{A_502}x = 1\n{A_502}"})
    assert len(branch.found("--diff", "main")) == 1


def test_committed_unsaved_and_untracked_changes_all_count(branch):
    branch.write({"codes.py": "DOWN = 502\n"})
    commit()
    branch.write({"old/a b.py": f"{A_502}x = 1\n{A_502}", "fresh.py": A_502})
    new = ["fresh.py:1 TW001", "old/a b.py:1 TW001", "route.py:2 TW001"]
    assert branch.found("--diff", "main") == new
    assert branch.found("--diff", "HEAD", "route.py", "fresh.py") == new[:1]
    assert len(branch.found()) == 4


def test_what_the_base_has_fixed_since_is_not_blamed_on_the_branch(branch):
    git("switch", "main")
    branch.write({"old/a b.py": ""})
    commit()
    git("switch", "work")
    assert branch.found("--diff", "main") == []


def test_a_base_that_git_does_not_know_is_refused(branch):
    assert "fetch-depth: 0" in branch.refusal("--diff", "origin/main")
    assert "--diff failed" in branch.refusal("--diff=--all")
    assert "Drop --diff" in branch.refusal("--diff", "main", "--write-baseline")
