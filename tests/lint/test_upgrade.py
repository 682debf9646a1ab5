"""A gate that was green with release 0.1.0 stays green, also where a finding has moved or gone.

In `release_project.txt`, `was: CODE` marks each finding of that release. The release itself wrote
`release_baseline.json` for that project, so neither file may change.
"""

import re
from pathlib import Path

from tests.lint.projects import files_in

FILES = files_in(Path(__file__).with_name("release_project.txt"))
BASELINE = Path(__file__).with_name("release_baseline.json").read_bytes()
MARK = r"was: (TW\d+)"


def test_its_baseline_passes_and_hides_no_new_call(project):
    assert project.write(FILES).found() == [
        "app/server/base.js:1 TW005",
        "app/server/routes.py:5 TW005",
        "app/server/routes.py:22 TW001",
    ]
    assert project.write({"tellwhy-baseline.json": BASELINE}).found() == []
    another = "try { work(); } catch (boom) { sendProblem(res, boom); }\n"
    assert project.write({"app/server/new.js": another}).found() == ["app/server/base.js:1 TW005"]
    assert project.run("--write-baseline").exit_code == 0
    assert project.write({"app/server/newer.js": another}).found() == []


def test_its_ignore_comments_pass(project):
    ignored = {n: re.sub(MARK, r"tellwhy: ignore[\1] we know", text) for n, text in FILES.items()}
    assert project.write(ignored).found() == []


def test_a_moved_finding_can_be_ignored_where_it_now_stands(project):
    base = FILES["app/server/base.js"].rstrip() + " // tellwhy: ignore[TW005] only staff get here\n"
    project.write(FILES | {"app/server/base.js": base})
    assert not any(".js" in place for place in project.found())


def test_the_new_rule_is_off_until_it_is_chosen(project):
    project.write(FILES)
    for flags in ([], ["--select", "ALL"], ["--select", "TW0"]):
        assert project.found("app/worker", *flags) == []
    for flags in (["--extend-select", "TW010"], ["--select", "dropped-error-body"]):
        assert project.found("app/worker", *flags) == ["app/worker/jobs.py:3 TW010"]
    project.write({"tellwhy.toml": '[lint]\nextend-select = ["TW010"]'})
    assert project.found("app/worker") == ["app/worker/jobs.py:3 TW010"]
    assert project.found("app/worker", "--ignore", "TW010") == []
