"""One parse and one walk of a file, both in C. Python sees only the nodes that were asked for."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

import tree_sitter_javascript
import tree_sitter_python
import tree_sitter_typescript
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from tellwhy_lint.syntax.python import PythonReader
from tellwhy_lint.syntax.reader import Reader
from tellwhy_lint.syntax.script import ScriptReader, TypeScriptReader

DEEPEST_NESTING = 500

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
    cursor.set_max_start_depth(DEEPEST_NESTING)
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
    for room in range(DEEPEST_NESTING, 0, -1):
        level = [each for node in level for each in node.children if each.descendant_count > room]
        if not level:
            return None
    return level[0]
