"""Which language a file is in, and how its bytes become text."""

import stat
from importlib.util import decode_source
from pathlib import Path

LARGEST_FILE = 2 * 1024 * 1024

LANGUAGE_OF = {
    **dict.fromkeys((".py", ".pyi", ".pyw"), "python"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "typescript"),
    ".tsx": "tsx",
    **dict.fromkeys((".js", ".jsx", ".mjs", ".cjs"), "javascript"),
}


class Unreadable(Exception):
    """A file cannot be checked at all. The text says why and what to do."""


def language_of(path: str) -> str | None:
    return LANGUAGE_OF.get(path[path.rfind(".") :].lower())


def read_bytes(path: str) -> bytes:
    file = Path(path)
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would wait for ever.
            raise Unreadable("it is not a regular file")
        if status.st_size > LARGEST_FILE:
            raise Unreadable(f"it is over the size limit of {LARGEST_FILE >> 20} MiB")
        return file.read_bytes()
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None


def is_minified(path: str, data: bytes) -> bool:
    """A bundler's output, in which a line holds dozens of blocks."""
    is_large = language_of(path) == "javascript" and len(data) > 20_000
    return is_large and data.count(b"{") > 10 * (data.count(b"\n") + data.count(b"\r") + 1)


def decode(path: str, data: bytes) -> str:
    """The text as the language's own runtime reads it, with every line ending as a newline."""
    if b"\0" in data[:8]:
        raise Unreadable("it is binary or UTF-16; save it as UTF-8")
    if language_of(path) != "python":
        return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    try:
        return decode_source(data)
    except (SyntaxError, ValueError, LookupError) as error:
        raise Unreadable(f"it cannot be decoded ({error}); save it as UTF-8") from None
