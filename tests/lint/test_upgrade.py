"""Baselines that earlier releases wrote for `release_project.txt` open whole.

`release_baseline.json` is from 0714d3e, and `release_baseline_2.json` from 234a4a4 with TW010 on.
The releases themselves wrote them, so none of the three files may change.
"""

from pathlib import Path

import pytest

from tests.lint.projects import A_502, files_in

FILES = files_in(Path(__file__).with_name("release_project.txt"))


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("release_baseline.json", ["app/server/base.js:1 TW005"]),
        (
            "release_baseline_2.json",
            ["app/server/routes.py:12 TW005", "app/server/routes.py:14 TW005"],
        ),
    ],
)
def test_an_old_baseline_hides_what_it_knew_and_can_be_rewritten(project, name, moved):
    baseline = {"tellwhy-baseline.json": Path(__file__).with_name(name).read_bytes()}
    assert "app/server/routes.py:22 TW001" in project.write(FILES).found()
    assert project.write(baseline).found("--ignore", "TW010") == moved
    assert project.run("--write-baseline").exit_code == 0
    assert project.write({"new.py": A_502}).found() == ["new.py:1 TW001"]
