"""TW004: a credential or header map given to telemetry, or an address given to analytics."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tellwhy_lint.facts.constants import is_header_name
from tellwhy_lint.facts.frameworks import RESPONSE_NAMES
from tellwhy_lint.facts.names import (
    chain_of,
    last_word,
    mentions,
    name_of,
    root_of,
    snake,
    vocabulary,
)
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import Channel, Emission, emissions
from tellwhy_lint.findings import EXEMPT
from tellwhy_lint.rules.rule import ConstantUse, Rule, Violation
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.control_flow import conditions
from tellwhy_lint.syntax.values import (
    ANY,
    SPREAD,
    Call,
    Derived,
    Imported,
    Items,
    Literal,
    Member,
    Name,
    Parameter,
    Record,
    Text,
    Value,
)

CREDENTIAL, HEADERS, EMAIL = "a credential", "a whole header map", "an e-mail address"

_CREDENTIALS = vocabulary("""
    password passwd pwd passphrase secret apikey authorization bearer jwt credentials creds cookie
    cookies
""")
# Most keys open a cache or a dictionary. These open an account.
_KEY_KINDS = vocabulary("""
    api secret private access master admin auth upstream provider vendor signing encryption license
    licence service subscription virtual gateway customer live raw plain plaintext webhook write
    hmac role openai ai anthropic openrouter router gemini azure aws stripe groq mistral cohere
    sendgrid
""")
# In a gateway many tokens are pieces of text, and a few are cursors.
_HARMLESS_TOKENS = vocabulary("""
    per first last next prev page pagination continuation cursor sync resume cancel cancellation
    abort stop start end eos bos pad unk sep special max min total input output prompt completion
    context ctx reset lock idempotency text delta current stream streamed
""")
_HARMLESS = vocabulary("""
    has have is was use uses needs need requires require should can with without no missing num n
    count masked mask redacted hashed hash safe scrubbed sanitized sanitised clean cleaned filtered
    allowed obfuscated truncated short public publishable show include send valid invalid verified
""")
_DESCRIBES = vocabulary("""
    id ids name names count length len size type kind prefix suffix hint hash fingerprint digest
    present set exists configured status source path file url domain alias label 4 ok at
""")
_WRAPPERS = re.compile(
    r"_(value|str|string|text|raw|plain|plaintext|header|bytes|address)$|(?<=headers)_(dict|map)$"
)


@lru_cache(maxsize=50_000)
def sensitivity(name: str) -> str | None:
    spelt = snake(name)
    if spelt in ("auth_header", "auth_headers"):
        return CREDENTIAL
    if name == "META":  # Django's headers.
        return HEADERS
    *before, last = _WRAPPERS.sub("", spelt).split("_")
    if _HARMLESS.intersection(before):
        return None
    if last == "key":
        return CREDENTIAL if _KEY_KINDS.intersection(before[-1:]) else None
    if last == "token":
        return None if _HARMLESS_TOKENS.intersection(before) else CREDENTIAL
    if last == "headers":
        return HEADERS
    if last in ("email", "emails") or spelt.endswith("e_mail"):
        return EMAIL
    return CREDENTIAL if last in _CREDENTIALS or spelt.endswith(("db_pass", "api_keys")) else None


def is_harmless(name: str) -> bool:
    """Whether a name says that its value only describes something: `key_id`, `masked_token`."""
    *before, last = snake(name).split("_")
    return last in _DESCRIBES or bool(_HARMLESS.intersection([*before, last]))


_MEASURES = {"len", "bool", "boolean", "type", "isinstance", "keys", "sorted", "list", "sum", "id"}
_GETTER = re.compile(
    r"(get|read|load|fetch|resolve|decrypt|extract|create|generate|issue|mint)_|headers$|cookies$"
)
_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]+\.[a-z]{2,}")
# A mask, prose, or the name of a field.
_NO_SECRET = re.compile(r"[*<\[ ]|(?i:redacted)|^[a-z]+(?:_[a-z]+)+$")
_ENVIRONMENT = (["os", "environ"], ["process", "env"], ["environ"])
# Where a token comes from if it marks a lock, a run or a place, and where if it opens an account.
_MARKING = vocabulary("""
    uuid uuid4 nanoid time now monotonic mtime pid process start counter count next lock acquire set
    cursor sha md symbol object stat stdout file
""")
_ISSUING = vocabulary("""
    auth oauth authorization authenticate access bearer jwt sign login credential credentials secret
    secrets session key header headers cookie cookies env environ getenv config settings decrypt
    json body query params args form data request req api refresh
""")
_TOKEN_ISSUERS = vocabulary("hf huggingface hub github gitlab slack bot user id identity app csrf")
_STORES_HASHES = re.compile(rb"hash(?:ed)?_?[tT]oken|token_?[hH]ash")


def check(source: Source) -> Iterator[Violation | ConstantUse]:
    for emission in source.facts(emissions):
        for name, kind, value in _sensitive(source, emission.payload):
            if kind == EMAIL and emission.channel is not Channel.ANALYTICS:
                continue
            message = f"`{name}`, {kind}, is given to {emission.channel}."
            origins = source.flow.origins(value)
            if (
                _is_own_method(source, emission)
                or _is_misnamed(source, name, kind, value)
                or _is_marker(source, emission, name, value)
                or _is_masked(source, emission, value)
            ):
                yield Violation(emission.node, EXEMPT)
            elif (
                _is_constant(source, name, value)
                and len(origins) == 1
                and isinstance(origins[0], Imported)
            ):
                yield ConstantUse(emission.node, origins[0], fallback=message)
            else:
                yield Violation(emission.node, message)
                break


def check_constant(constant: int | str, settings: Settings) -> str | None:
    return EXEMPT if is_header_name(str(constant)) else None


def _is_misnamed(source: Source, name: str, kind: str, value: Value) -> bool:
    """Whether the place that a value comes from shows that its name misleads."""
    if kind == HEADERS:
        return _is_of_a_response(source, value) or _is_one_header(source, value)
    if _is_constant(source, name, value) and any(map(is_header_name, source.flow.strings(value))):
        return True
    *before, last = snake(name).split("_")
    if last != "token" or _ISSUING.intersection(before) or _KEY_KINDS.intersection(before):
        return False
    if before and not _TOKEN_ISSUERS.intersection(before) and source.has_text(b"tokenizer"):
        return True  # Beside a tokenizer, a token of no known issuer is a piece of text.
    return all(_is_hash_or_marker(source, each) for each in source.flow.origins(value))


def _is_constant(source: Source, name: str, value: Value) -> bool:
    """A call that is given a header's name returns that header's value."""
    return name.isupper() or not any(isinstance(each, Call) for each in source.flow.reach([value]))


def _is_own_method(source: Source, emission: Emission) -> bool:
    """A tracer takes a name first. So `start_span(headers)` is a method of the program's own."""
    match source.reader.value(emission.node):
        case Call(Member(_, "start_span" | "startSpan"), [first, *_]):
            return sensitivity(name_of(first)) == HEADERS
    return False


def _is_marker(source: Source, emission: Emission, name: str, value: Value) -> bool:
    """A plain `token` that the log line knows as `startToken`, and that nothing issued."""
    if name != "token" or any(
        mentions("_".join(chain_of(each)), _ISSUING) or isinstance(each, Parameter)
        for each in source.flow.origins(value)
    ):
        return False
    names = map(name_of, source.flow.reach(emission.payload, inside=True))
    return any(last_word(each) == "token" and mentions(each, _HARMLESS_TOKENS) for each in names)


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


def _is_hash_or_marker(source: Source, origin: Value) -> bool:
    if _is_clean(source, origin, CREDENTIAL):
        return True
    if isinstance(origin, Member) and origin.name == "token":
        # A program that hashes its tokens keeps the hash in its rows.
        is_row = not mentions("_".join(chain_of(origin)), _ISSUING - {"key"} | {"self", "this"})
        return is_row and any(source.facts(_token_hashes))
    if isinstance(origin, Call | Member) and isinstance(root_of(origin), Name):
        names = "_".join(chain_of(origin))
        return not mentions(names, _ISSUING) and mentions(names, _MARKING)
    return False


def _token_hashes(source: Source) -> Iterator[bool]:
    yield _STORES_HASHES.search(source.reader.source) is not None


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
            if _is_secret_setting(name):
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
            return CREDENTIAL if _is_secret_setting(setting) else None
    return sensitivity(re.split("_(?:from|for|by|of)_", name)[0])


def _is_secret_setting(name: str) -> bool:
    if re.search("(PUBLIC|PUBLISHABLE|OBJECT|CACHE|PARTITION|SORT|ROUTING)_KEY$", name):
        return False
    return sensitivity(name) == CREDENTIAL or name.endswith(("_KEY", "_PASS", "_DSN"))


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
    check_constant=check_constant,
)
