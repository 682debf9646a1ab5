"""`--diff BASE`: the project is also checked as it was at BASE, and those findings are left out.

Changed lines alone would not do: a new constant or import can make a finding in another file.
"""

import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tellwhy_lint.findings import Finding, LintError
from tellwhy_lint.formats import fingerprint
from tellwhy_lint.project.files import is_checked
from tellwhy_lint.settings import Settings

_HUNK = re.compile(rb"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class Change:
    """What the working tree has changed since it branched from `base`. Paths are absolute."""

    def __init__(self, base: str, settings: Settings) -> None:
        self._top = settings.root
        self._top = self._git("rev-parse", "--show-toplevel").decode().rstrip("\n")
        advice = "Name a branch or commit, and in CI fetch the history (`fetch-depth: 0`)."
        found = self._git("merge-base", "--end-of-options", base, "HEAD", advice=advice)
        self._commit = found.decode().strip()
        self._new_name: dict[str, str] = {}
        untracked = self._names("ls-files", "--others", "--exclude-standard")
        self._untracked = {f"{self._top}/{name}" for name in untracked}
        self._deleted: set[str] = set()
        self.before: dict[str, bytes | None] = dict.fromkeys(self._untracked)
        names = iter(self._names("diff", "--name-status", "--find-renames", self._commit))
        for status in names:
            path = f"{self._top}/{(name := next(names))}"
            if status.startswith("R"):
                self._new_name[path] = f"{self._top}/{next(names)}"
                self.before[self._new_name[path]] = None
            elif status == "D":
                self._deleted.add(path)
            if status == "A":
                self.before[path] = None
            elif not Path(path).is_symlink() and not Path(path).is_dir():
                if is_checked(path, settings) or name.endswith(".json"):  # Import aliases.
                    self.before[path] = self._git("cat-file", "blob", f"{self._commit}:{name}")

    def old_targets(self, targets: Sequence[Path]) -> list[Path]:
        """The targets, and the old name of each file that was moved into them."""
        inside = {new for new in self.before if any(map(Path(new).is_relative_to, targets))}
        moved = [old for old, new in self._new_name.items() if new in inside]
        moved += self._deleted if inside & self._untracked else ()
        return [*targets, *map(Path, moved)]

    def new_findings(self, before: Sequence[Finding], after: Sequence[Finding]) -> set[Finding]:
        old = Counter(self._identity(each) for each in before)
        groups = defaultdict(list)
        for each in after:
            groups[self._identity(each)].append(each)
        new: set[Finding] = set()
        for key, alike in groups.items():
            # Of lines that read alike, blame the added ones.
            if key[0] and 0 < old[key] < len(alike):
                added = self._added_rows(key[0])
                alike.sort(key=lambda each: each.span.row in added)
            new.update(alike[old[key] :])
        return new

    def _identity(self, finding: Finding) -> tuple[str, str, str]:
        """Git sees a move that is not staged as a deleted file and an untracked one."""
        path = self._new_name.get(finding.filename, finding.filename)
        is_loose = path in self._deleted or path in self._untracked
        return "" if is_loose else path, finding.code, fingerprint(finding)

    def _added_rows(self, path: str) -> set[int]:
        flags = ("--unified=0", "--no-color", "--no-ext-diff", "--no-textconv")
        hunks = _HUNK.findall(self._git("diff", *flags, self._commit, "--", f":(literal){path}"))
        return {int(first) + n for first, count in hunks for n in range(int(count or 1))}

    def _names(self, command: str, *args: str) -> list[str]:
        output = self._git(command, "-z", *args, "--")
        return output.decode(errors="surrogateescape").split("\0")[:-1]

    def _git(self, *args: str, advice: str = "") -> bytes:
        try:
            done = subprocess.run(["git", *args], cwd=self._top, capture_output=True)
        except OSError as error:
            raise LintError(f"--diff needs git, which cannot be run: {error.strerror}.") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip() or "no common ancestor"
            raise LintError(f"--diff failed in `git {args[0]}`: {said}. {advice}".strip())
        return done.stdout
