"""The log on stderr: text for a person at a terminal, JSON lines for everything else."""

import json
import sys
from typing import Any

from tellwhy._text import one_line, printable

_NOT_AS_FIELDS = frozenset({"time", "level", "message", "exception", "trace_id", "span_id"})
_AS_UTF8 = json.JSONEncoder(ensure_ascii=False).encode


def write_to_stderr(entry: dict[str, Any]) -> None:
    stream = sys.stderr
    if stream.isatty():
        line = _as_text(entry)
    else:
        # Where the stream allows it, a pasted sentence is found in the log as it was typed.
        line = _AS_UTF8(entry) if stream.encoding == "utf-8" else json.dumps(entry)
    stream.write(printable(line).replace("\u2028", r"\u2028").replace("\u2029", r"\u2029") + "\n")
    stream.flush()


def _as_text(entry: dict[str, Any]) -> str:
    message = entry["message"]
    fields = [
        f"{name}={value}"
        for name, value in entry.items()
        if name not in _NOT_AS_FIELDS and not (name == "request_id" and str(value) in message)
    ]
    line = f"{entry['time'][11:19]}Z {entry['level']:<7} "
    line += "  ".join(map(one_line, (message, *fields)))
    # Indented, so that no text inside an exception can pass for a record of its own.
    return "\n    ".join((line, *str(entry.get("exception", "")).splitlines()))
