"""From a file's bytes to its syntax tree.

The parse and the walk both run in C. Python sees only the nodes that were asked for.
"""

import stat
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.util import decode_source
from operator import attrgetter
from pathlib import Path

import tree_sitter_javascript
import tree_sitter_python
import tree_sitter_typescript
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from tellwhy_lint.syntax.python import PythonReader
from tellwhy_lint.syntax.reader import Reader
from tellwhy_lint.syntax.script import ScriptReader, TypeScriptReader

MAX_FILE_BYTES = 2 * 1024 * 1024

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


def read_bytes(path: str, given: bytes | None = None) -> bytes:
    """The file's bytes, or those `given` in its place."""
    try:
        if (size_of(path) if given is None else len(given)) > MAX_FILE_BYTES:
            raise Unreadable(f"it is over the size limit of {MAX_FILE_BYTES >> 20} MiB")
        return Path(path).read_bytes() if given is None else given
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None


def size_of(path: str) -> int:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe would block.
        raise Unreadable("it is not a regular file")
    return status.st_size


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


MAX_NESTING = 500

_GRAMMARS = {
    "python": (tree_sitter_python.language, PythonReader),
    "typescript": (tree_sitter_typescript.language_typescript, TypeScriptReader),
    "tsx": (tree_sitter_typescript.language_tsx, TypeScriptReader),
    "javascript": (tree_sitter_javascript.language, ScriptReader),
}
# The grammars trail the languages in the syntax of types, where no rule looks.
_TYPES = {"type", "type_parameter", "type_parameters", "type_alias_statement", "type_annotation"}

start_of = attrgetter("start_byte")


@dataclass
class Parsed:
    """`nodes` holds each capture of the reader's query, in the order of the file."""

    reader: Reader
    root: Node
    nodes: defaultdict[str, list[Node]]


def parse(text: str, language: str) -> Parsed:
    parser, query, reader = _tools(language)
    source = text.encode(errors="replace")
    known = source
    for new, old in reader.RESPELLINGS.items():
        known = known.replace(new, old)
    root = parser.parse(known).root_node
    cursor = QueryCursor(query)
    cursor.set_max_start_depth(MAX_NESTING)
    captured = {name: sorted(found, key=start_of) for name, found in cursor.captures(root).items()}
    return Parsed(reader(source), root, defaultdict(list, captured))


@cache
def _tools(language: str) -> tuple[Parser, Query, type[Reader]]:
    load, reader = _GRAMMARS[language]
    grammar = Language(load())
    return Parser(grammar), Query(grammar, reader.QUERY), reader


def first_syntax_error(root: Node) -> Node | None:
    waiting = [root] if root.has_error else []
    while waiting:
        node = waiting.pop()
        if node.is_error or node.is_missing:
            return node
        waiting += [
            child for child in node.children[::-1] if child.has_error and child.type not in _TYPES
        ]
    return None


def first_too_deep(root: Node) -> Node | None:
    level = [root]
    for room in range(MAX_NESTING, 0, -1):
        level = [each for node in level for each in node.children if each.descendant_count > room]
        if not level:
            return None
    return level[0]
