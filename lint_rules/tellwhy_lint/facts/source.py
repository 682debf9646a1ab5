"""One parsed file, as the rules see it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar, cast

from tree_sitter import Node

from tellwhy_lint.facts.flow import Flow
from tellwhy_lint.facts.names import mentions, name_of, snake, vocabulary
from tellwhy_lint.facts.scopes import GROWING_METHODS, Scope, Scopes
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Helper
from tellwhy_lint.syntax.parsing import parse, start_of
from tellwhy_lint.syntax.values import Call, Definition, Member, Value

T = TypeVar("T")

_PLAIN_TARGET = re.compile(rb"\w+[:, ]")

_REDACTING = vocabulary("""
    redact redacted mask masked scrub scrubbed sanitize sanitized sanitise sanitised censor
    obfuscate anonymize anonymise hash hashed fingerprint digest encrypt
""")


class Source:
    """`path` counts from the project's root. `imported_helpers` go by the text that calls them."""

    def __init__(
        self, path: str, text: str, language: str, settings: Settings, helpers: Mapping[str, Helper]
    ) -> None:
        parsed = parse(text, language)
        self.settings = settings
        self.path = path
        self.imported_helpers = helpers
        self.own_helpers: dict[Scope, Helper] = {}
        self._helper_names = {each.rpartition(".")[2] for each in helpers}
        self.is_python = language == "python"
        self.root, self.nodes, self.reader = parsed.root, parsed.nodes, parsed.reader
        self.scopes = Scopes(parsed)
        imported = (each.target for found in self.scopes.imports.values() for each in found)
        self.packages = {each.module.partition(".")[0] for each in imported}
        self.flow = Flow(
            self.scopes, lambda call: self.redacts(call) or self._is_named_envelope(call)
        )
        self._facts: dict[object, Any] = {}
        self._calls: defaultdict[str, list[Node]] = defaultdict(list)
        callee_name = self.reader.callee_name
        for node in self.nodes["call"]:
            self._calls[callee_name(node)].append(node)
        growing = (node for name in GROWING_METHODS for node in self._calls.get(name, ()))
        self.nodes["growth"] = sorted(growing, key=start_of)
        self._original_of = self._aliases()
        self._calls_by_original = [(self._original_of.get(n, n), c) for n, c in self._calls.items()]

    def facts(self, find: Callable[["Source"], Iterator[T]]) -> list[T]:
        """What `find` finds here, worked out once for all the rules that ask."""
        if find not in self._facts:
            self._facts[find] = list(find(self))
        return cast(list[T], self._facts[find])

    def fact_set(self, find: Callable[["Source"], Iterator[T]]) -> frozenset[T]:
        if (key := (find, frozenset)) not in self._facts:
            self._facts[key] = frozenset(find(self))
        return cast(frozenset[T], self._facts[key])

    def calls(self, wanted: Callable[[str], object]) -> Iterator[Call]:
        """The calls whose callee has a wanted name. No other call is ever read."""
        for node in self.call_nodes(wanted):
            if isinstance(call := self.reader.value(node), Call):
                yield call

    def call_nodes(self, wanted: Callable[[str], object]) -> Iterator[Node]:
        for name, nodes in self._calls_by_original:
            if wanted(name):
                yield from nodes

    def find(self, text: bytes, inside: Node | None = None) -> Iterator[Node]:
        """The smallest node around each place where `text` stands."""
        inside = inside or self.root
        for hit in re.compile(re.escape(text)).finditer(self.reader.source, *inside.byte_range):
            if node := inside.descendant_for_byte_range(*hit.span()):
                yield node

    def has_text(self, text: bytes) -> bool:
        if text not in self._facts:
            self._facts[text] = text in self.reader.source
        return bool(self._facts[text])

    def release(self) -> None:
        """Undo the reference cycles. The collector takes twice as long to free them."""
        scopes = self.scopes
        for each in (*scopes.all, scopes.module, scopes, self.flow, self.reader, self):
            vars(each).clear()

    def add_helpers(self, found: Mapping[Scope, Helper]) -> None:
        self.own_helpers |= found
        self._helper_names |= {scope.name for scope in found}

    def helper_calls(self) -> Iterator[tuple[Call, Helper]]:
        for name in sorted(self._helper_names):
            for call in map(self.reader.value, self._calls.get(name, ())):
                if isinstance(call, Call) and (helper := self.helper(call)):
                    yield call, helper

    def helper(self, call: Call) -> Helper | None:
        if name_of(call) not in self._helper_names:
            return None
        for origin in self.flow.origins(call.callee):
            if isinstance(origin, Definition):
                return self.own_helpers.get(self.scopes.around(origin.node))
        return self.imported_helpers.get(self.callee_text(call.node))

    def callee_text(self, call: Node) -> str:
        part = call.child_by_field_name
        return self.reader.text(part("function") or part("constructor"))

    def name(self, value: Value) -> str:
        """The last name of a callee or class, with an import's alias undone."""
        name = name_of(value)
        return self._original_of.get(name, name)

    def redacts(self, call: Call) -> bool:
        name = self.name(call)
        return mentions(name, _REDACTING) or snake(name) in self.settings.redactor_names

    def is_envelope(self, value: Value) -> bool:
        """Whether it is a call of a function that builds the project's error body."""
        if not isinstance(value, Call):
            return False
        return self._is_named_envelope(value) or (self.helper(value) or Helper()).is_envelope

    def _is_named_envelope(self, call: Call) -> bool:
        return snake(self.name(call)) in self.settings.envelope_names

    @cached_property
    def decorators(self) -> dict[Scope, list[Value]]:
        found = defaultdict(list)
        for node in self.nodes["decorator"]:
            if scope := self.scopes.after(node):
                found[scope].append(self.reader.read_inner(node))
        return found

    @cached_property
    def member_writes(self) -> list[tuple[Node, Member]]:
        """Each assignment to a field, such as `response.status_code = ...`, with its target."""
        found = []
        for site in self.nodes["site"]:
            if _PLAIN_TARGET.match(self.reader.source, site.start_byte):
                continue
            left = site.child_by_field_name("left")
            if left and left.type != "identifier" and site.type.startswith("assignment"):
                if isinstance(target := self.reader.value(left), Member):
                    found.append((site, target))
        return found

    def _aliases(self) -> dict[str, str]:
        found = {
            each.alias: each.target.path[0]
            for statement in self.scopes.imports.values()
            for each in statement
            if each.target.path and each.alias != each.target.path[0]
        }
        for name, bindings in self.scopes.module.bindings.items():
            node = bindings[0].node
            value = node.child_by_field_name("right") or node.child_by_field_name("value")
            target = node.child_by_field_name("name")
            # `dumps = json.dumps`, `const { inspect: show } = util`
            if value and (
                value.type in ("attribute", "member_expression")
                or (target and target.type == "object_pattern")
            ):
                found[name] = name_of(bindings[0].read()) or name
        return found
