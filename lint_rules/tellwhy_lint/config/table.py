"""A TOML table whose every complaint names the file, the key and the fix."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tellwhy_lint.findings import LintError


class Table:
    """Keys may be spelt with dashes, as in ruff, or with underscores."""

    def __init__(self, values: dict[str, Any], name: str, file: Path | str) -> None:
        self.values = values
        self._name = name
        self._file = file

    def mistake(self, key: str, problem: str) -> LintError:
        return LintError(f"{self._file}: `{self._full(self._spelling(key))}` {problem}")

    def allow_only(self, *keys: str) -> None:
        for key in self.values:
            if key.replace("-", "_") not in keys:
                raise self.mistake(key, f"is not a setting. {suggestion(key, keys)}")
            if "-" in key and key.replace("-", "_") in self.values:
                raise self.mistake(key, "is set twice, with dashes and with underscores. Keep one.")

    def get(self, key: str, default: object = None) -> object:
        return self.values.get(self._spelling(key), default)

    def text(self, key: str, example: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or (default is None and not value.strip()):
            raise self.mistake(key, f'needs some text, such as "{example}".')
        return value

    def texts(self, key: str, example: str, default: Collection[str] | None = ()) -> list[str]:
        """With no `default`, the list is required and may not be empty."""
        value = self.get(key, list(default or ()))
        is_valid = isinstance(value, list) and all(isinstance(v, str) and v.strip() for v in value)
        if not isinstance(value, list) or not is_valid or (default is None and not value):
            raise self.mistake(key, f'needs a list of text, such as ["{example}"].')
        return [each.strip() for each in value]

    def table(self, key: str) -> "Table":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.mistake(key, f"needs a table. Write it as [{self._full(key)}].")
        return Table(value, self._full(self._spelling(key)), self._file)

    def tables(self, key: str) -> list["Table"]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise self.mistake(key, f"needs a list of tables. Write each as [[{self._full(key)}]].")
        return [Table(v, f"{self._full(key)}[{i}]", self._file) for i, v in enumerate(value)]

    def _spelling(self, key: str) -> str:
        dashed = key.replace("_", "-")
        return dashed if key not in self.values and dashed in self.values else key

    def _full(self, key: str) -> str:
        return f"{self._name}.{key}".lstrip(".")


def suggestion(given: str, known: Collection[str]) -> str:
    close = get_close_matches(given, known, n=1, cutoff=0.82)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}."
