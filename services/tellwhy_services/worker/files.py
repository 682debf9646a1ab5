"""Writing JSON, and replacing a file so that no reader sees half of it."""

import json
import os
import tempfile
from pathlib import Path


def json_bytes(document: object, indent: int | None = None) -> bytes:
    """Raises `ValueError` for a number that JSON cannot spell."""
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, indent=indent)
    # UTF-8 has no lone surrogates; this handler spells one as JSON's own escape.
    return text.encode(errors="backslashreplace")


def strict(document: object) -> object:
    """The document with null for NaN and infinity, which other programs refuse to read."""
    return json.loads(json.dumps(document), parse_constant=lambda _: None)


def replace_json(path: Path, document: object, mode: int = 0o600) -> None:
    """Write through a symbolic link, in one step."""
    target = path.resolve()
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(json_bytes(document, indent=2) + b"\n")
            file.flush()
            os.fsync(descriptor)
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
