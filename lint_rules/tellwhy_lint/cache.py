"""Summaries from earlier runs, each valid for as long as its file's bytes are the same."""

import hashlib
import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Summary

_PARSERS = ("tree-sitter", "tree-sitter-python", "tree-sitter-javascript", "tree-sitter-typescript")


class _Stored(msgspec.Struct, array_like=True):
    stamp: bytes
    entries: dict[bytes, tuple[bytes, Summary]]


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


class Cache:
    """With no `folder` it keeps nothing. A damaged or read-only cache costs only time."""

    def __init__(self, folder: Path | None, settings: Settings) -> None:
        self._file = folder / "lint.msgpack" if folder else None
        self._stored = _Stored(_stamp(settings) if folder else b"", {})
        self._has_changed = False
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            found = (
                msgspec.msgpack.decode(self._file.read_bytes(), type=_Stored)
                if self._file
                else None
            )
            if found and found.stamp == self._stored.stamp:
                self._stored = found

    def get(self, path: str, content: bytes) -> Summary | None:
        known, summary = self._stored.entries.get(os.fsencode(path), (b"", None))
        return summary if known == content else None

    def put(self, path: str, content: bytes, summary: Summary) -> None:
        self._stored.entries[os.fsencode(path)] = (content, summary)
        self._has_changed = True

    def save(self) -> None:
        if self._file is None or not self._has_changed:
            return
        entries = self._stored.entries
        self._stored.entries = {p: e for p, e in entries.items() if os.access(p, os.F_OK)}
        with suppress(OSError):
            if not self._file.parent.exists():
                self._file.parent.mkdir(parents=True)
                self._file.with_name(".gitignore").write_text("*\n")
            replace_file(self._file, msgspec.msgpack.encode(self._stored))


def replace_file(file: Path, data: bytes) -> None:
    """A reader sees the old bytes or the new, never a part."""
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _stamp(settings: Settings) -> bytes:
    """All else that a summary depends on: our own code, the parsers and some of the settings."""
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    rules = [
        (rule.description, rule.pattern.pattern, rule.paths.patterns, rule.count)
        for rule in settings.custom_rules
    ]
    names = (sorted(settings.envelope_names), sorted(settings.redactor_names))
    inputs = (settings.root, settings.approved_links, names, rules, list(map(version, _PARSERS)))
    return digest(b"".join(code) + ascii(inputs).encode())
