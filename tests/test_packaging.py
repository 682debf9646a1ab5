import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_the_library_alone_is_a_part_of_the_whole():
    library, whole = project(ROOT / "telemetry"), project(ROOT)
    assert set(library["dependencies"]) < set(whole["dependencies"])
    for key in ("version", "requires-python", "entry-points"):
        assert library[key] == whole[key]
