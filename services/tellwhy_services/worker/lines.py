"""One line of a JSON Lines file, as editors save it."""

import json
from typing import Any


class BadLine(Exception):
    """Its text says what is wrong, and never quotes the line: that may hold a prompt."""

    def __init__(self, problem: str, *, spoils_the_rest: bool = False) -> None:
        super().__init__(problem)
        self.spoils_the_rest = spoils_the_rest


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None for a blank line."""
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        document = json.loads(text)
    except UnicodeDecodeError:
        raise BadLine("it is not UTF-8. Save the file as UTF-8.", spoils_the_rest=True) from None
    except json.JSONDecodeError as error:
        raise BadLine(
            f"it is not valid JSON ({error.msg}: column {error.colno}). "
            "Write one whole object on each line."
        ) from None
    except (RecursionError, ValueError):
        raise BadLine("it is nested too deeply, or holds an absurdly long number.") from None
    if not isinstance(document, dict):
        raise BadLine("it is not a JSON object. Write one object on each line.")
    return document
