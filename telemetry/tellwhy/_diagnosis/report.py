"""What an error body says."""

import json
import re
from dataclasses import dataclass


def code_key(code: str) -> str:
    return re.sub(r"[\W_]", "", code).lower()


@dataclass
class Report:
    status: int
    text: str
    code_keys: frozenset[str]


def read_report(status: int, body: bytes) -> Report:
    text = body[:65536].decode(errors="replace")
    try:
        error = json.loads(text)["error"]
        code = error.get("code")
        if status == 200 and isinstance(code, int):
            status = code
        return Report(status, str(error["message"]), frozenset([code_key(str(code))]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return Report(status, text, frozenset())
