"""TW004: a credential or header map given to telemetry, or an address given to analytics."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from tellwhy_lint.facts.flow import is_construction
from tellwhy_lint.facts.frameworks import RESPONSE_NAMES
from tellwhy_lint.facts.names import chain_of, last_word, mentions, name_of, snake, vocabulary
from tellwhy_lint.facts.secrets import (
    CREDENTIAL,
    EMAIL,
    HEADERS,
    announces_a_credential,
    is_harmless,
    is_secret_setting,
    sensitivity,
)
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import Channel, Emission, emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.control_flow import conditions
from tellwhy_lint.syntax.reader import fill

_MEASURES = {"len", "bool", "boolean", "type", "isinstance", "keys", "sorted", "list", "sum", "id"}
_GETTER = re.compile(
    r"(get|read|load|fetch|resolve|decrypt|extract|create|generate|issue|mint)_|headers$|cookies$"
)
# Other text that is written in the source is a mask, a name or a default that everyone knows.
_LOOKS_RANDOM = re.compile(r"(?=\D*\d)[\w.+/=-]{16,}")
_ENVIRONMENT = (["os", "environ"], ["process", "env"], ["environ"])
# Where a token comes from if it marks a lock or a run.
_MARKING = vocabulary("uuid uuid4 nanoid time now monotonic counter lock acquire set symbol page")
# `for token in stream` walks a model's output.
_OUTPUT = re.compile("^tokens$|stream|chunk|complet|generat|output|split|tokenize|encode|delta")
_OF_A_RESPONSE = re.compile(r"(?i)(?![^,]*request)[^,]*response")
_HOLE = re.compile(r"%[-.\d]*[a-z]|\{\}")
_CARRIERS = vocabulary("request req self this session config settings body data")
# After "API key: ", a name with another ending says what else the value is.
_SAYS_NOTHING = vocabulary("key k token item entry value val given provided received candidate")
_USED_AS_A_KEY = re.compile(
    rb"""(?ix)(?:(?:Bearer\ |[?&]key=)\$?\{ | api[_-]?key["']?\s*[=:]\s*
        | (?:mask|redact)\w*\((?=\w+\)))(\w+)\s*[,)}\n]"""
)
_FOR_API_KEYS = re.compile("(?:api_key|key_(?:manager|pool|rotat))(?!.*cache)")
_ONE_OF_A_POOL = re.compile("(?:current|next|new|old|previous|selected|chosen|failed)_key")
_SETS_A_PROFILE = re.compile(r"identify|people_set|set(?:_once|_\w+_properties)?")
# A server that makes its own first password has no other way to tell its operator.
_HANDED_OVER = re.compile(
    r"(?i)\b(?:(?:generated|initial|temporary|default) (?:\w+ ){0,2}password|bootstrap token)\b"
)
_COMMAND_LINE = re.compile(r"(?:^|/)(?:scripts?|bin|cli|commands|tools)[/.]")


def check(source: Source) -> Iterator[Violation]:
    for emission in source.facts(emissions):
        found = (*_sensitive(source, emission.payload), *_labelled(source, emission))
        for name, kind, value in found:
            if _is_on_purpose(source, emission, kind):
                continue
            if not _is_misnamed(source, emission, name, kind, value):
                yield Violation(emission.node, f"`{name}`, {kind}, is given to {emission.channel}.")


def _is_on_purpose(source: Source, emission: Emission, kind: str) -> bool:
    callee = source.callee_text(emission.node)
    if kind == EMAIL:
        is_profile = _SETS_A_PROFILE.fullmatch(snake(callee.rpartition(".")[2]))
        return emission.channel is not Channel.ANALYTICS or bool(is_profile)
    # A command prints a key for its user, and so does a server that was told `--show-token`.
    if callee in ("console.log", "print") and _COMMAND_LINE.search(source.path):
        return True
    if _HANDED_OVER.search(source.reader.text(emission.node)):
        return True
    tests = (source.reader.text(test) for test, outcome in conditions(emission.node) if outcome)
    return any(mentions(test, vocabulary("show reveal dev development")) for test in tests)


def _labelled(source: Source, emission: Emission) -> Iterator[tuple[str, str, ir.Value]]:
    """Variables with no telling name, which the log line's words or their use show to be keys."""
    match emission.payload:
        case [ir.Literal(str(form)) as template, *given] if given and _HOLE.search(form):
            texts = [fill(template, given, _HOLE.pattern)]
        case payload:
            texts = [ir.Text(payload), *source.flow.reach(payload)]
    for text in texts:
        for before, value in pairwise(text.parts) if isinstance(text, ir.Text) else ():
            if not isinstance(value, ir.Name | ir.Member) or not isinstance(before, ir.Literal):
                continue
            name = value.name if value.name.isidentifier() else chain_of(value)[0]
            if last_word(name.partition("_to_")[0]) not in _SAYS_NOTHING or is_harmless(name):
                continue
            is_key = announces_a_credential(str(before.value)) or _is_used_as_a_key(source, value)
            if is_key and not _is_safe(source, value):
                yield name, CREDENTIAL, value


def _is_used_as_a_key(source: Source, value: ir.Value) -> bool:
    """A plain `key` that its function sends, masks, takes from `api_keys` or is named after."""
    if not isinstance(value, ir.Name) or not mentions(value.name, vocabulary("key")):
        return False
    scope = source.scopes.around(value.node)
    at, (start, end) = value.node.start_byte, scope.node.byte_range
    near = _USED_AS_A_KEY.findall(source.reader.source, max(start, at - 3000), min(end, at + 3000))
    if value.name.encode() in near:
        return True
    steps = source.flow.step(value)
    pools = (each.owner for each in steps if isinstance(each, ir.Member) and each.name == ir.ANY)
    if any(sensitivity(name_of(each)) == CREDENTIAL for each in pools):
        return True
    is_given = value.name == "key" and any(isinstance(each, ir.Parameter) for each in steps)
    homes = [*(each.name for each in scope.chain()), *(n for v in steps for n in chain_of(v))]
    is_one_key = is_given or _ONE_OF_A_POOL.fullmatch(snake(value.name)) is not None
    return is_one_key and any(_FOR_API_KEYS.search(snake(each)) for each in homes)


def _is_misnamed(source: Source, emission: Emission, name: str, kind: str, value: ir.Value) -> bool:
    """Whether the place that a value comes from shows that its name misleads."""
    said, origins = source.reader.text(emission.node), source.flow.origins(value)
    if kind == HEADERS:
        # The headers that came back hold no key of ours. Those of `response.request` do.
        found = source.flow.reach([value], stop=lambda each: isinstance(each, ir.Member))
        owners = [last_word(name_of(each.owner)) for each in found if isinstance(each, ir.Member)]
        return RESPONSE_NAMES.issuperset(owners) if owners else bool(_OF_A_RESPONSE.match(said))
    if last_word(name) == "keys" and isinstance(value, ir.Member):  # As often their names or rows.
        return not mentions("_".join(chain_of(value)), _CARRIERS)
    if snake(name) != "token":
        return False
    # A program that hashes its tokens keeps the hash in its rows.
    if isinstance(value, ir.Member) and re.search(rb"hash(?:ed)?_?[tT]oken", source.reader.source):
        return not mentions("_".join(chain_of(value)), _CARRIERS)
    return all(mentions("_".join(chain_of(each)), _MARKING) for each in origins)


def _is_a_mask(source: Source, value: ir.Value) -> bool:
    if isinstance(value, ir.Text):
        return all(isinstance(each, ir.Literal | ir.Derived) for each in value.parts)
    return isinstance(value, ir.Literal) or (isinstance(value, ir.Call) and source.redacts(value))


def _is_made_harmless(source: Source, value: ir.Value) -> bool:
    """By its name, or as in `key[:4] + "..." if len(key) > 8 else key`."""
    if isinstance(value, ir.Name | ir.Member) and is_harmless(value.name):
        return True
    arms = source.flow.step(value) if isinstance(value, ir.Name | ir.Choice) else ()
    return any(_is_a_mask(source, each) for each in arms if not isinstance(each, ir.Literal))


def _sensitive(source: Source, payload: list[ir.Value]) -> Iterator[tuple[str, str, ir.Value]]:
    for value in source.flow.reach(payload, inside=True, stop=partial(_is_opaque, source)):
        name = name_of(value)
        if isinstance(value, ir.Record):
            for key, field in value.fields:
                kind = None if isinstance(field, ir.Call) else sensitivity(key)
                if kind and not _is_safe(source, field):
                    yield key, kind, field
        elif isinstance(value, ir.Member) and chain_of(value) in _ENVIRONMENT:
            yield name, "the whole environment", value
        elif isinstance(value, ir.Member) and chain_of(value.owner) in (*_ENVIRONMENT, ["os"]):
            if is_secret_setting(name):
                yield name, CREDENTIAL, value
        elif value in payload and isinstance(value, ir.Name) and _is_each_header(source, value):
            yield "headers", HEADERS, value
        elif (kind := _kind_by_name(value)) and not _is_safe(source, value):
            yield name, kind, value


def _is_each_header(source: Source, value: ir.Name) -> bool:
    """The value in a loop over the headers, with no test that picks some of them."""
    if not source.has_text(b"headers.items()") or any(
        "==" in source.reader.text(test) for test, _ in conditions(value.node)
    ):
        return False
    return any(
        chain_of(v)[-4:] == ["headers", "items", ir.ANY, "1"] for v in source.flow.step(value)
    )


def _kind_by_name(value: ir.Value) -> str | None:
    if isinstance(value, ir.Name | ir.Member):
        is_setting = value.name.endswith("_header") and chain_of(value)[0] in ("config", "settings")
        return None if is_setting else sensitivity(value.name)
    if not isinstance(value, ir.Call) or not _GETTER.match(name := snake(name_of(value))):
        return None
    match value.args:
        # `get_secret("REDIS_PORT")` reads a setting like any other.
        case [ir.Literal(str(setting)), *_] if re.fullmatch(r"[A-Z0-9]+(_[A-Z0-9]+)+", setting):
            return CREDENTIAL if is_secret_setting(setting) else None
    return sensitivity(re.split("_(?:from|for|by|of)_", name)[0])


def _is_opaque(source: Source, value: ir.Value) -> bool:
    """A function or an object may hide what it is given, but a URL may end in `?key=...`."""
    start, _, last = snake(name_of(value)).rpartition("_")
    if last == "url":
        return is_harmless(start)
    if isinstance(value, ir.Call) and is_construction(value):
        return last not in ("error", "headers", "params")
    if isinstance(value, ir.Record) and ir.SPREAD in dict(value.fields):
        # `{...headers, Authorization: "[redacted]"}`
        return any(sensitivity(key) and _is_a_mask(source, field) for key, field in value.fields)
    return source.flow.is_a_result(value) or _is_made_harmless(source, value)


def _is_safe(source: Source, value: ir.Value) -> bool:
    """Whether what a sensitive name holds is known, and is not what the name suggests."""
    if isinstance(value, ir.Literal):
        return True
    for found in source.flow.reach([value], stop=lambda each: _is_clean(source, each)):
        if found is not value and isinstance(found, ir.Member) and found.name == ir.ANY:
            return name_of(value) == "token" and bool(_OUTPUT.search(snake(name_of(found.owner))))
        if not source.flow.step(found) and not _is_clean(source, found):
            return False
    return True


def _is_clean(source: Source, value: ir.Value) -> bool:
    match value:
        case ir.Derived() | ir.Record() | ir.Items() | ir.Text():  # Their parts are judged alone.
            return True
        case ir.Literal(str(text)):
            return not _LOOKS_RANDOM.fullmatch(text)
        case ir.Literal() | ir.Caught() | ir.Imported(_, ()):  # The last is a module, as is `jwt`.
            return True
        case ir.Call():
            name = name_of(value)
            return source.redacts(value) or snake(name) in _MEASURES or is_harmless(name)
        case ir.Parameter(annotation=annotation):
            return annotation in ("bool", "boolean", "int", "number")
    return _is_made_harmless(source, value)


RULE = Rule(
    code="TW004",
    name="secret-in-telemetry",
    summary="A key, token, password or header map in telemetry, or an e-mail address in analytics.",
    why="Telemetry is kept for long, copied to vendors and read by many people.",
    instead="Record an id, a length or whether it is set, or pass it through a redactor.",
    bad='logger.info("calling {} with {}", url, api_key)\n',
    good='logger.info("calling {} with key {}", url, key_id)\n',
    check=check,
)
