"""TW004: a credential or header map given to telemetry, or an address given to analytics."""

import re
from collections.abc import Iterator
from itertools import pairwise

from tellwhy_lint.facts.errors import holds_exception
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
from tellwhy_lint.syntax.control_flow import conditions, contains
from tellwhy_lint.syntax.reader import fill
from tellwhy_lint.syntax.values import (
    ANY,
    SPREAD,
    Call,
    Derived,
    Items,
    Literal,
    Member,
    Name,
    Parameter,
    Record,
    Text,
    Value,
)

_MEASURES = {"len", "bool", "boolean", "type", "isinstance", "keys", "sorted", "list", "sum", "id"}
_GETTER = re.compile(
    r"(get|read|load|fetch|resolve|decrypt|extract|create|generate|issue|mint)_|headers$|cookies$"
)
_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]+\.[a-z]{2,}")
# A mask, prose, or the name of a field or a header.
_NO_SECRET = re.compile(r"[*<\[ ]|(?i:redacted|^x(?:-[a-z]+)+$)|^[a-z]+(?:_[a-z]+)+$")
_ENVIRONMENT = (["os", "environ"], ["process", "env"], ["environ"])
# Where a token comes from if it marks a lock or a run.
_MARKING = vocabulary("uuid uuid4 nanoid time now monotonic counter lock acquire set symbol")
_ISSUED = re.compile(r"access|auth|refresh|api|bearer|session|hf|hub|git|slack|bot|user|id_")
_CARRIERS = vocabulary("request req self this session config settings body data")
# After "API key: ", a name that ends in one of these still says what else the value is.
_SOMETHING_ELSE = vocabulary("""
    e err error exc ex message msg reason result response data info record provider model email
    user account username i idx n text body code detail config state
""")
_USED_AS_A_KEY = re.compile(
    r"""(?i)(?:Bearer \$?\{|api[_-]?key["']?\s*[=:]\s*|(?:mask|redact)\w*\()(\w+)\s*[,)}\n]"""
)
_FOR_API_KEYS = re.compile("api_key|key_(?:manager|pool|rotat)")
_SETS_A_PROFILE = re.compile(r"identify|people_set|set(?:_once|_\w+_properties)?")
_COMMAND_LINE = re.compile(r"(?:^|/)(?:scripts?|bin|cli|commands|tools|examples?)[/.]")


def check(source: Source) -> Iterator[Violation]:
    for emission in source.facts(emissions):
        for name, kind, value in (
            *_sensitive(source, emission.payload),
            *_labelled(source, emission),
        ):
            if not (
                _is_on_purpose(source, emission, kind)
                or _is_misnamed(source, emission, name, kind, value)
                or _is_masked(source, emission, value)
            ):
                yield Violation(emission.node, f"`{name}`, {kind}, is given to {emission.channel}.")
                break


def _is_on_purpose(source: Source, emission: Emission, kind: str) -> bool:
    callee = source.callee_text(emission.node)
    if kind == EMAIL:
        is_profile = _SETS_A_PROFILE.fullmatch(snake(callee.rpartition(".")[2]))
        return emission.channel is not Channel.ANALYTICS or bool(is_profile)
    # A command prints a key for its user, and so does a server that was told `--show-token`.
    if callee in ("console.log", "print") and _COMMAND_LINE.search(source.path):
        return True
    tests = (source.reader.text(test) for test, outcome in conditions(emission.node) if outcome)
    return any(mentions(test, vocabulary("show reveal")) for test in tests)


def _labelled(source: Source, emission: Emission) -> Iterator[tuple[str, str, Value]]:
    """Variables with no telling name, which the log line's words or their use show to be keys."""
    texts: list[Value] = [Text(emission.payload), *emission.payload]
    match emission.payload:
        case [Literal(str(form)) as template, *given] if given and re.search(r"%[sr]|\{\}", form):
            texts = [fill(template, given, r"%[-.\d]*[a-z]|\{\}")]
    for text in texts:
        for before, value in pairwise(text.parts) if isinstance(text, Text) else ():
            if not isinstance(value, Name | Member) or not isinstance(before, Literal):
                continue
            is_key = announces_a_credential(str(before.value)) or _is_used_as_a_key(source, value)
            name = value.name if value.name.isidentifier() else chain_of(value)[0]
            if is_key and last_word(name) not in _SOMETHING_ELSE and not is_harmless(name):
                if not _is_safe(source, value, CREDENTIAL) and not holds_exception(source, value):
                    yield name, CREDENTIAL, value


def _is_used_as_a_key(source: Source, value: Value) -> bool:
    """A plain `key` that its function sends, masks, takes from `api_keys` or is named after."""
    if not isinstance(value, Name) or not mentions(value.name, vocabulary("key")):
        return False
    scope = source.scopes.around(value.node)
    if value.name in _USED_AS_A_KEY.findall(source.reader.text(scope.node)):
        return True
    for found in source.flow.step(value):
        if isinstance(found, Member) and found.name == ANY:
            return sensitivity(name_of(found.owner)) == CREDENTIAL
        if isinstance(found, Parameter) and value.name == "key":
            return any(_FOR_API_KEYS.search(snake(each.name)) for each in scope.chain())
    return False


def _is_misnamed(source: Source, emission: Emission, name: str, kind: str, value: Value) -> bool:
    """Whether the place that a value comes from shows that its name misleads."""
    if kind == HEADERS:
        return _is_of_a_response(source, value) or _is_one_header(source, value)
    if last_word(name) != "token" or _ISSUED.search(snake(name)):
        return False
    if snake(name) != "token" and source.has_text(b"tokenizer"):
        return True  # Beside a tokenizer, a token of no known issuer is a piece of text.
    if isinstance(value, Name) and not contains(
        source.scopes.around(value.node).node, emission.node
    ):
        return True  # Deep inside some other function, a `token` is as often a word of a text.
    origins = source.flow.origins(value)
    if all(isinstance(each, Member) and each.name == "token" for each in origins):
        # A program that hashes its tokens keeps the hash in its rows.
        is_row = not mentions("_".join(chain_of(origins[0])), _CARRIERS)
        return is_row and re.search(rb"hash(?:ed)?_?[tT]oken", source.reader.source) is not None
    return all(mentions("_".join(chain_of(each)), _MARKING) for each in origins)


def _is_masked(source: Source, emission: Emission, secret: Value) -> bool:
    """In `{...headers, Authorization: "[redacted]"}`, the mask replaces the field that held it."""
    shown = list(source.flow.reach(emission.payload, inside=True, stop=_masks_a_field))
    masks = [each for each in shown if isinstance(each, Record) and _masks_a_field(each)]
    rest = [field for each in masks for field in _unmasked_fields(source, each)]
    return bool(masks) and secret not in (*shown, *source.flow.reach(rest, inside=True))


def _masks_a_field(value: Value) -> bool:
    return (
        isinstance(value, Record)
        and any(key == SPREAD for key, _ in value.fields[:1])
        and any(isinstance(field, Literal) and sensitivity(key) for key, field in value.fields)
    )


def _unmasked_fields(source: Source, record: Record) -> list[Value]:
    (_, copied), *own = record.fields
    found = [each for each in source.flow.origins(copied) if isinstance(each, Record)]
    kept = [field for each in found for key, field in each.fields if key not in dict(own)]
    return [*(kept if found else [copied]), *(field for _, field in own)]


def _is_of_a_response(source: Source, value: Value) -> bool:
    """The headers that came back hold no key of ours. Those of `response.request` do."""
    found = source.flow.reach([value], stop=lambda each: isinstance(each, Member))
    owners = [each.owner for each in found if isinstance(each, Member)]
    return bool(owners) and all(last_word(name_of(each)) in RESPONSE_NAMES for each in owners)


def _is_one_header(source: Source, value: Value) -> bool:
    """In a loop over the headers, a test has picked this one by its name."""
    if not isinstance(value, Name) or not any(map(_is_each_header, source.flow.step(value))):
        return False
    tests = (source.reader.text(test) for test, outcome in conditions(value.node) if outcome)
    names = [name for test in tests for name in re.findall(r"""== ["']([\w-]+)""", test)]
    return bool(names) and not any(map(sensitivity, names))


def _sensitive(source: Source, payload: list[Value]) -> Iterator[tuple[str, str, Value]]:
    for value in source.flow.reach(payload, inside=True, stop=_says_it_is_harmless):
        if isinstance(value, Literal) and "@" not in str(value.value):
            continue
        name = name_of(value)
        if isinstance(value, Record):
            for key, field in value.fields:
                if (kind := sensitivity(key)) and not _is_safe(source, field, kind):
                    yield key, kind, field
        elif isinstance(value, Literal) and _ADDRESS.fullmatch(str(value.value)):
            yield "a literal", EMAIL, value
        elif isinstance(value, Member) and chain_of(value) in _ENVIRONMENT:
            yield name, "the whole environment", value
        elif isinstance(value, Member) and chain_of(value.owner) in (*_ENVIRONMENT, ["os"]):
            if is_secret_setting(name):
                yield name, CREDENTIAL, value
        elif value in payload and any(map(_is_each_header, source.flow.step(value))):
            yield "headers", HEADERS, value
        elif (kind := _kind_by_name(value)) and not _is_safe(source, value, kind):
            yield name, kind, value


def _is_each_header(value: Value) -> bool:
    return chain_of(value)[-4:] == ["headers", "items", ANY, "1"]


def _kind_by_name(value: Value) -> str | None:
    if isinstance(value, Name | Member):
        return sensitivity(value.name)
    if not isinstance(value, Call) or not _GETTER.match(name := snake(name_of(value))):
        return None
    match value.args:
        # `get_secret("REDIS_PORT")` reads a setting like any other.
        case [Literal(str(setting)), *_] if re.fullmatch(r"[A-Z0-9]+(_[A-Z0-9]+)+", setting):
            return CREDENTIAL if is_secret_setting(setting) else None
    return sensitivity(re.split("_(?:from|for|by|of)_", name)[0])


def _says_it_is_harmless(value: Value) -> bool:
    return isinstance(value, Name | Member) and is_harmless(value.name)


def _is_safe(source: Source, value: Value, kind: str) -> bool:
    """Whether what a sensitive name holds is known, and is not what the name suggests."""
    if isinstance(value, Literal):
        return True
    for found in source.flow.reach([value], stop=lambda each: _is_clean(source, each, kind)):
        if found is not value and isinstance(found, Member) and found.name == ANY:
            return _is_text_token(value, found)
        if not source.flow.step(found) and not _is_clean(source, found, kind):
            return False
    return True


def _is_clean(source: Source, value: Value, kind: str) -> bool:
    match value:
        case Derived() | Record() | Items() | Text():  # What they hold is judged by itself.
            return True
        case Literal(str(text)):
            return kind == HEADERS or len(text) < 8 or _NO_SECRET.search(text) is not None
        case Literal():
            return True
        case Call():
            return (
                source.redacts(value)
                or snake(name_of(value)) in _MEASURES
                or is_harmless(name_of(value))
            )
        case Parameter(annotation=annotation):
            return annotation in ("bool", "boolean", "int", "number")
    return _says_it_is_harmless(value)


def _is_text_token(value: Value, element: Member) -> bool:
    """`for token in stream` walks a model's output."""
    return name_of(value) == "token" and bool(
        re.search(
            "^tokens$|stream|chunk|complet|generat|output|split|tokenize|encode|delta",
            snake(name_of(element.owner)),
        )
    )


RULE = Rule(
    code="TW004",
    name="secret-in-telemetry",
    summary="A key, token, password or header map in telemetry, or an e-mail address in analytics.",
    why="Telemetry is kept for long, copied to vendors and read by many people.",
    instead="Record an id, a length or whether it is set, or pass it through a redactor.",
    bad="""\
logger.info("calling {} with {}", url, api_key)
""",
    good="""\
logger.info("calling {} with key {}", url, key_id)
""",
    check=check,
)
