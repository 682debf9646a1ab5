"""Following a value back through variables, constants, fields and this file's own functions."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from tellwhy_lint.facts.names import chain_of, name_of, root_of, snake, vocabulary
from tellwhy_lint.facts.scopes import Scopes
from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.reader import fill

# Calls whose result still holds their first argument, or their receiver.
_CONVERSIONS = vocabulary("""
    str repr ascii bytes int tuple string number parse_int http_status dumps stringify loads parse
    pformat inspect jsonable_encoder asdict deepcopy copy freeze from from_entries entries values
    encode b_64_encode btoa quote urlencode encode_uri_component escape gettext gettext_lazy dedent
    mapping_proxy_type headers map structured_clone iter
""")
_SAME_CONTENT = vocabulary("""
    strip lstrip rstrip trim lower upper to_lower_case to_upper_case encode decode to_string copy
    items entries values split splitlines removeprefix removesuffix replace replace_all
    get_secret_value model_dump model_dump_json dict to_dict to_json multi_items
""")
_LOOKUPS = vocabulary("get getenv pop header get_header getone getlist get_all")
_MERGES = vocabulary("dict assign ordered_dict")
SELF = ("self", "cls", "this")
_FOLLOWED = {ir.Name, ir.Member, ir.Call}
_MASK = re.compile(r"(?i)\*|redact|hidden|mask|xxx")
_KEY = re.compile(r"[\w.$-]+")

# Bounds on the work for one use, so that a file's cost stays in step with its size.
_MAX_VALUES = 400
_MAX_HOPS = 24


class Flow:
    def __init__(self, scopes: Scopes, is_opaque: Callable[[ir.Call], bool]) -> None:
        self._scopes = scopes
        self._is_opaque = is_opaque
        self._steps: dict[ir.Value, Sequence[ir.Value]] = {}
        self._entered: set[ir.Value] = set()
        self._hops = 0

    def step(self, value: ir.Value) -> Sequence[ir.Value]:
        """What `value` stands for, one hop back. Empty when there is no more to know."""
        if type(value) not in _FOLLOWED:
            return value.options if isinstance(value, ir.Choice) else ()
        if value not in self._steps:
            if self._hops > _MAX_HOPS:
                return ()
            self._steps[value] = ()  # Ends a cycle.
            self._hops += 1
            found: list[ir.Value] = []
            if isinstance(value, ir.Name):
                found = [each.read() for each in self._scopes.lookup(value.name, value.node)]
                found = found or self._starred(value.name)
            elif isinstance(value, ir.Member):
                found = list(self._member(value))
            elif isinstance(value, ir.Call):
                found = list(self._call(value))
            self._hops -= 1
            self._steps[value] = found
        return self._steps[value]

    def reach(
        self,
        values: Iterable[ir.Value],
        *,
        inside: bool = False,
        stop: Callable[[ir.Value], bool] | None = None,
    ) -> Iterator[ir.Value]:
        """The values and all that they stand for; with `inside`, also all that they hold.

        A value that `stop` accepts is given, but not followed.
        """
        waiting = list(values)
        seen = set(waiting)
        most = len(waiting) + _MAX_VALUES
        for value in waiting:
            yield value
            if stop is None or not stop(value):
                for found in (*self.step(value), *parts_of(value)) if inside else self.step(value):
                    if found not in seen and len(waiting) < most:
                        seen.add(found)
                        waiting.append(found)

    def origins(self, value: ir.Value) -> list[ir.Value]:
        if not self.step(value):
            return [value]
        return [found for found in self.reach([value]) if not self.step(found)]

    def strings(self, value: ir.Value) -> list[str]:
        found = self.origins(value)
        return [
            each.value
            for each in found
            if isinstance(each, ir.Literal) and isinstance(each.value, str)
        ]

    def qualified(self, value: ir.Value) -> list[str]:
        """The names along a chain, with an import's own module and name in place of its alias."""
        names, root = chain_of(value), root_of(value)
        for found in self.reach([root], stop=lambda each: isinstance(each, ir.Call)):
            if isinstance(found, ir.Imported):
                return [found.module, *(found.path or names[:1]), *names[1:]]
        return names

    def _starred(self, name: str) -> list[ir.Value]:
        """A constant or class that nothing here binds may come from `import *`."""
        stars = self._scopes.module.bindings.get(ir.ANY, ()) if name[:1].isupper() else ()
        modules = (each.read() for each in stars)
        return [
            ir.Imported(each.module, (name,)) for each in modules if isinstance(each, ir.Imported)
        ]

    def _member(self, member: ir.Member) -> Iterator[ir.Value]:
        owner, name = member.owner, member.name
        # An enum's member, a URL object, or a class that stands for its status.
        if name in ("value", "href") or (name == "status_code" and name_of(owner)[:1].isupper()):
            yield owner
        if isinstance(owner, ir.Name) and owner.name in SELF:
            if home := self._scopes.class_around(owner.node):
                yield from (each.read() for each in home.bindings.get(name, ()))
                if name not in home.bindings:
                    bases = self._scopes.parsed.reader.bases(home.node)
                    yield from home.set_by_constructor.get(name) or (
                        ir.Member(b, name) for b in bases
                    )
        for found in self.reach([owner]):
            match found:
                case ir.Imported(module, path) if len(path) < _MAX_HOPS:
                    yield ir.Imported(module, (*path, name))
                case ir.Record(fields):
                    for key, value in fields:
                        if key == ir.SPREAD:
                            yield ir.Member(value, name)
                        elif name in (key, ir.ANY):
                            yield value
                case ir.Items(items):
                    yield from (item for i, item in enumerate(items) if name in (str(i), ir.ANY))
                case ir.Definition(node) if (scope := self._scopes.around(node)).is_class:
                    yield from (each.read() for each in scope.bindings.get(name, ()))

    def _call(self, call: ir.Call) -> Iterator[ir.Value]:
        if self._is_opaque(call):
            return
        name, args = snake(name_of(call.callee)), call.args
        receiver = call.callee.owner if isinstance(call.callee, ir.Member) else None
        if name in _MERGES and (args or call.keywords):
            yield ir.Record([*((ir.SPREAD, arg) for arg in args), *call.keywords])
        elif name == "format" and isinstance(receiver, ir.Literal):
            yield fill(receiver, [*args, *(value for _, value in call.keywords)], r"\{[\w!:.]*\}")
        elif name in ("list", "sorted") and args and name_of(args[0]) in ("items", "values"):
            yield args[0]
        elif name == "catch" and receiver:
            yield receiver
        elif name in ("format", "join", "concat"):
            yield ir.Text([receiver or ir.Value(), *args, *(value for _, value in call.keywords)])
        elif name == "getattr" and len(args) > 1:
            yield from (ir.Member(args[0], self._key(args[1])), *args[2:])
        elif name in _LOOKUPS and args:
            yield from (ir.Member(receiver or ir.Value(), self._key(args[0])), *args[1:2])
        elif name.startswith("replace") and args and _MASK.search("".join(self.strings(args[-1]))):
            yield ir.Derived()
        elif name == "cast":
            yield from args[1:]
        elif name in _CONVERSIONS or name in _SAME_CONTENT or name_of(call.callee) == "_":
            yield from args[:1] if name in _CONVERSIONS or not name else ()
            yield from [receiver] if receiver and name in _SAME_CONTENT else ()
        else:
            yield from self._results(call)

    def _key(self, key: ir.Value) -> str:
        """`client.get("/token")` is a request, not a look-up, so only a word counts as a key."""
        match self.strings(key):
            case [text]:
                return text if _KEY.fullmatch(text) else ""
        return ir.ANY

    def is_a_result(self, value: ir.Value) -> bool:
        """Whether it is a call that is followed into a function, here or in another file."""
        return bool(self.step(value)) and value in self._entered

    def _results(self, call: ir.Call) -> Iterator[ir.Value]:
        if not is_construction(call):
            self._entered.add(call)
        root = call.callee.owner if isinstance(call.callee, ir.Member) else call.callee
        for callee in self.origins(call.callee) if isinstance(root, ir.Name) else ():
            if isinstance(callee, ir.Imported):
                yield callee
            elif isinstance(callee, ir.Definition):
                scope = self._scopes.around(callee.node)
                yield from [callee] if scope.is_class else (value for _, value in scope.results)


def parts_of(value: ir.Value) -> Sequence[ir.Value]:
    """What a container holds. An instance of a class holds what it was made from."""
    if isinstance(value, ir.Text):
        return value.parts
    if isinstance(value, ir.Record):
        return [field for _, field in value.fields]
    if isinstance(value, ir.Items):
        return value.items
    if isinstance(value, ir.Call) and is_construction(value):
        return arguments_of(value)
    return ()


def is_construction(call: ir.Call) -> bool:
    name = name_of(call.callee)
    return not isinstance(call.callee, ir.Call) and name[:1].isupper() and name != "Boolean"


def arguments_of(call: ir.Call) -> list[ir.Value]:
    return [*call.args, ir.Record(call.keywords)] if call.keywords else call.args
