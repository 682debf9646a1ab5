"""A config's errors in words: the key, and the fix. Values are never quoted."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

_SECRET_WORDS = ("key", "secret", "token", "password")


def describe_errors(path: Path, invalid: ValidationError, root: type[BaseModel]) -> str:
    return "\n".join(f"{path}: {_describe(error, root)}" for error in invalid.errors())


def _describe(error: ErrorDetails, root: type[BaseModel]) -> str:
    place = error["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    match error["type"]:
        case "extra_forbidden":
            problem = f"no such key. {_suggestion(place, root)}"
        case "missing":
            problem = "it is missing. Add it"
        case "tuple_type" if isinstance(error["input"], dict):
            problem = f"it is a list of tables. Write [[{key}]], with double brackets"
        case "tuple_type":
            problem = "it must be a list. Put it in square brackets"
        case "model_type" | "dict_type":
            problem = f"it must be a table. Write [{key}] above its keys"
        case _:
            problem = error["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
    sentence = problem if problem.endswith((".", "?")) else f"{problem}."
    return f"{key}: {sentence}" if key else sentence


def _suggestion(place: Sequence[int | str], root: type[BaseModel]) -> str:
    name = str(place[-1])
    sections = [root]
    for part in place[:-1]:
        fields = [
            section.model_fields[part] for section in sections if part in section.model_fields
        ]
        sections = [found for field in fields for found in _sections(field.annotation)] or sections
    known = list(dict.fromkeys(key for section in sections for key in section.model_fields))
    if f"{name}_env" in known and name.endswith(_SECRET_WORDS):
        return f"Secrets come from the environment: name the variable in {name}_env"
    if place[:-1] and name in root.model_fields and not any(_sections_of(root, name)):
        return "It belongs at the top of the file, above the first [table]"
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]}?"
    return f"Use one of: {', '.join(known)}"


def _sections_of(model: type[BaseModel], name: str) -> Iterator[type[BaseModel]]:
    return _sections(model.model_fields[name].annotation)


def _sections(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)
