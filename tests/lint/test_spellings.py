"""Each file in `spellings/` is a project for one rule, in which `--- NAME` starts a file.

The rule must report every line that ends in `<-`, and no other. The marks are model-labelled.
"""

import re
from pathlib import Path

import pytest

from tests.lint.projects import files_in

SPELLINGS = sorted(Path(__file__).with_name("spellings").glob("*.txt"))


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda path: path.stem)
def test_a_rule_reports_the_marked_lines_and_no_others(project, spellings):
    files = files_in(spellings)
    lines = {
        f"{name}:{row} {spellings.stem}": line.strip()
        for name, text in files.items()
        for row, line in enumerate(text.split("\n"), 1)
    }
    marked = {place for place, line in lines.items() if line.endswith("<-")}
    # A comment can excuse a finding, so the linter must not see the marks.
    unmarked = {name: re.sub(r"(?m) *(#|//) <-$", "", text) for name, text in files.items()}

    found = set(project.write(unmarked).found("--select", spellings.stem))

    wrong = [f"missed {place}: {lines[place]}" for place in sorted(marked - found)]
    wrong += [f"false alarm {place}: {lines.get(place)}" for place in sorted(found - marked)]
    assert marked
    assert not wrong, "\n".join(wrong)
