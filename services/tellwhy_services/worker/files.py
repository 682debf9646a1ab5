"""Writing JSON, and replacing a file so that no reader sees half of it."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def json_bytes(document: object, indent: int | None = None) -> bytes:
    """Raises `ValueError` for a number that JSON cannot spell."""
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, indent=indent)
    # UTF-8 has no lone surrogates; this handler spells one as JSON's own escape.
    return text.encode(errors="backslashreplace")


def strict(document: object) -> object:
    """The document with null for NaN and infinity, which other programs refuse to read."""
    return json.loads(json.dumps(document), parse_constant=lambda _: None)


def replace_json(path: Path, document: object, mode: int = 0o600) -> None:
    with replacing(path, mode) as file:
        file.write(json_bytes(document, indent=2) + b"\n")


@contextmanager
def replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Writes a temporary file and renames it atomically. A symbolic link is followed."""
    target = path.resolve()
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
