"""Small projects on disk, and the lint command run on them in this process."""

import json
import re
from textwrap import dedent

from click.testing import CliRunner

from tellwhy_lint.cli import main

A_502 = "abort(502)\n"
BOUNDARY = '[[lint.boundaries]]\nfrom = ["app/server"]\nforbid = ["app/worker"]\n'


def files_in(path):
    """The files of a project that is kept in one text, in which `--- NAME` starts a file."""
    _, *parts = re.split(r"^--- (.+)\n", path.read_text(encoding="utf-8"), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, files):
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return self

    def run(self, *args, stdin=None):
        return CliRunner().invoke(main, list(map(str, args)), stdin, catch_exceptions=False)

    def findings(self, *args, stdin=None):
        result = self.run("--json", *args, stdin=stdin)
        assert result.exit_code in (0, 1), result.stderr
        findings = json.loads(result.stdout)
        assert result.exit_code == bool(findings)
        return findings

    def found(self, *args, stdin=None):
        """Each finding as `file:row code`."""
        findings = self.findings(*args, stdin=stdin)
        return [f"{f['filename']}:{f['location']['row']} {f['code']}" for f in findings]

    def refusal(self, *args):
        result = self.run(*args)
        assert (result.exit_code, result.stdout) == (2, "")
        return result.stderr
