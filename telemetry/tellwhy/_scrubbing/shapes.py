"""Credentials that can be told by their look, or by the name beside them.

To add a look, add a row to `SHAPES`. Every pattern must take linear time: it starts at a literal
or at the start of a word, and a repeat that may fail afterwards is bounded or cannot contain the
pattern's own start.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

MARK = "[redacted]"
# Characters in order of their frequency in telemetry. Any other counts as rare.
_COMMON = " eatcdsiornfb0123456789l-.u/hmp_gy"


class Found(NamedTuple):
    start: int
    end: int
    kind: str


@dataclass
class Shape:
    """`pattern` runs only on text that holds one of the lower-case `hints`.

    Its last group that matched is the secret; without a group, the whole match is.
    """

    kind: str
    hints: tuple[str, ...]
    pattern: str
    confirm: Callable[[str], bool] = bool

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.ASCII)


def lower_case(text: str) -> str:
    """In lower case, with every character where it was."""
    return text.lower() if text.isascii() else text.encode("ascii", "replace").lower().decode()


def screen(hints: Iterable[str], followed_by: str = "") -> re.Pattern[str]:
    """A fast prefilter: it matches inside each of these lower-case words, up to its end.

    `re` skips quickly to a character that can begin a match, and is slow from there. So each word
    is entered at its rarest character, and what lies before that is checked last.
    """
    rests = defaultdict(list)
    for hint in sorted(set(hints)):
        at = max(range(len(hint) - 1), key=lambda index: _rarity(hint[index]), default=0)
        rests[hint[at]].append(f"{re.escape(hint[at + 1 :])}(?<={re.escape(hint)})")
    branches = (f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in rests.items())
    return re.compile(f"(?:{'|'.join(branches)}){followed_by}")


def _rarity(character: str) -> int:
    return _COMMON.index(character) if character in _COMMON else len(_COMMON)


_PLACEHOLDER = re.compile(
    r"(?is)(?:\[(?:redacted|secure|filtered|scrubbed).*|<.*|\$\{.*|\{\w*\}?|%s|.*\*{3}.*|[x.…]+"
    r"|(?-i:\$[A-Z_]+)|your[a-z_-]*|redacted|none|null|undefined|true|false|bearer|basic"
    r"|missing|invalid|expired|required|empty|unset)\.?"
)
_WORDS = re.compile(r"[A-Za-z]?[a-z]{1,15}(?:[_.-][a-z]{1,15})?\.?|[A-Z_]+\.?|[\d.,]{1,11}")


def is_filled_in(value: str) -> bool:
    """False for what stands in a secret's place: `YOUR_KEY`, `<token>`, `***`, our own mark."""
    return bool(value) and not _PLACEHOLDER.fullmatch(value)


def looks_random(value: str) -> bool:
    """False also for a word, a number or the name of a variable, as in advice about keys."""
    return len(value) >= 6 and is_filled_in(value) and not _WORDS.fullmatch(value)


def _has_digit_or_capital(value: str) -> bool:
    return re.search(r"[A-Z0-9]", value) is not None


def _is_mixed(value: str) -> bool:
    """Whether it has digits and letters of both cases, as base62 does and no name or hash."""
    tail = value[3:]
    return tail != tail.lower() and tail != tail.upper() and any(map(str.isdigit, tail))


def _key(kind: str, prefixes: str, shortest: int) -> Shape:
    starts = prefixes.split()
    either = "|".join(map(re.escape, starts))
    return Shape(
        kind,
        tuple(start.lower() for start in starts),
        rf"(?<![A-Za-z0-9])(?:{either})[A-Za-z0-9]{{{shortest},}}[\w-]*",
    )


_FLAG_KINDS = ("api", "access", "secret", "private", "master", "admin", "auth")
# With the character before them, because "key" and "token" alone are in many errors.
_FLAG_WORDS = (
    *(f"{kind[-1]}{word}" for kind in (*_FLAG_KINDS, *"_-") for word in ("key", "keys")),
    *("-token", "_token", "secret", "password"),
)
_SECRET_FLAG = (
    rf"[\w-]{{0,40}}?(?:(?:{'|'.join(_FLAG_KINDS)})[_-]?keys?|secret|password)"
    r"|(?:[\w-]{0,40}?(?:api|access|auth|hf|bot)[_-])?token"
)

SHAPES = (
    Shape(
        "API key",
        ("sk-",),
        r"(?<![A-Za-z0-9])c?sk-[\w-]{8,}+\*?",
        # A provider shows a key that it has masked itself as `sk-proj-abc***`.
        lambda key: key[-1] != "*" and (len(key) >= 20 or _has_digit_or_capital(key)),
    ),
    Shape(
        "tellwhy key",
        ("tw_",),
        r"(?<![A-Za-z0-9])tw_[\w-]{12,}",
        lambda key: len(key) >= 46 or _has_digit_or_capital(key),
    ),
    _key("API key", "gsk_ xai- hf_ r8_ pplx- fw_ sk_ lsv2_pt_ lsv2_sk_", 20),
    _key("API key", "vck_ tvly- tvly-dev- tvly-prod- jina_ rpa_ flp_ sess- ek_ LTAI", 20),
    _key("API key", "dapi fc- dop_v1_ doo_v1_ cfut_ cfat_ glc_ glsa_ sntrys_ sntryu_ npm_", 32),
    Shape(
        "API key",
        ("nvapi-", "tgp_v1_", "pcsk_", "pylf_v", "wandb_v1_", "aq.", "pa-", "bce-v3/"),
        r"(?<![A-Za-z0-9])(?:nvapi-|tgp_v1_|pcsk_|pylf_v\d_|wandb_v1_|AQ\.|pa-|bce-v3/ALTAK-)"
        r"[\w/-]{20,}",
        _is_mixed,
    ),
    Shape("API key", ("llm|",), r"LLM\|\d{6,}\|[\w-]{16,}"),
    Shape(
        "API key",
        ("ark-", "ms-"),
        r"(?<![\w-])(?:ark|ms)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}[\w-]*",
    ),
    Shape("Google key", ("aiza", "gocspx-"), r"(?:AIza|GOCSPX-)[\w-]{20,}"),
    Shape("Google token", ("ya29.",), r"ya29\.[\w.-]{20,}"),
    Shape("AWS key", ("akia", "asia"), r"(?<![A-Za-z0-9])A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"),
    Shape("AWS key", ("absk", "bedrock-api-key-"), r"(?:ABSK|bedrock-api-key-)[\w+/=]{40,}"),
    Shape("Azure key", ("jqqj99",), r"(?<![A-Za-z0-9])[A-Za-z0-9]{52}JQQJ99[A-Za-z0-9]{18,}"),
    _key("GitHub token", "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", 20),
    Shape("GitLab token", ("glpat-",), r"glpat-[\w.-]{20,}"),
    Shape("Slack token", ("xox", "xapp-"), r"(?<![A-Za-z0-9])(?:xox[a-z]|xapp)-[\w-]{10,}"),
    _key("Stripe key", "sk_live_ sk_test_ rk_live_ rk_test_", 10),
    _key("PostHog key", "phc_ phx_ phs_", 20),
    Shape("webhook secret", ("whsec_",), r"whsec_[\w+/=-]{16,}"),
    Shape("JWT", ("eyj",), r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{2,}+(?:\.[\w-]*+){0,3}"),
    Shape(
        "private key",
        ("private key",),
        r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----.*?(?:-----END [A-Z ]*-----|\Z)",
    ),
    Shape(
        "Bearer token", ("bearer",), r"(?i)bearer[ \t]++([\w.~+/|:*-]*[\w~+/*-]=*)", looks_random
    ),
    Shape(
        "Basic credentials",
        ("basic",),
        r"(?i)\bbasic[ \t]++([a-z0-9+/]{8,}+=*)(?![\w-])",
        lambda value: len(value) % 4 == 0 and looks_random(value),
    ),
    # A password may hold `/` or `@`, but digits and then a path are a port.
    Shape(
        "password in a URL",
        ("@",),
        r"://[^\s:/\[\"']{0,128}:(?!\d{1,5}[/?#,\"'])"
        r"((?:(?!://)[^\s@\"]){1,2048}+(?:@[^\s@/?#\"',]{0,256}+(?=@))*)@",
        is_filled_in,
    ),
    Shape("password in a URL", ("@",), r"://([\w.~%-]{16,}+):?@", looks_random),
    Shape(
        "secret in a URL",
        ("key=", "sig=", "signature=", "auth=", "jwt=", "pass=", "session="),
        r"(?i)(?:[?&#]|&amp;|\A)(?:key|sig|[\w-]{0,20}signature|auth|jwt|pass|session)="
        r"([^\s&#\"'<>\\]+)",
        is_filled_in,
    ),
    Shape(
        "webhook path",
        ("hook", "/bot"),
        r"(?:hooks\.slack(?:-gov)?\.com/\w{1,20}/|discord(?:app)?\.com/api/(?:v\d+/)?webhooks/"
        r"|\.office\.com/webhook\w{0,2}/|hooks\.zapier\.com/hooks/|api\.telegram\.org/bot)"
        r"([\w/:@%-]{8,})",
    ),
    Shape(
        "webhook path",
        ("hook",),
        r"/(?:web)?hooks?/(?:[\w-]{1,19}/){0,3}([\w-]{20,})",
        _has_digit_or_capital,
    ),
    # A command line, as a shell has it or as a program prints its list of arguments.
    Shape(
        "credential",
        tuple(f"{word}{end}" for word in _FLAG_WORDS for end in " '\""),
        rf"(?i)(?<![\w-])--?(?:{_SECRET_FLAG})(?:['\"],)?[ \t\\\n]++"
        r"(?:'([^'\n-][^'\n]*+)|\"([^\"\n-][^\"\n]*+)|([^\s\"'-][^\s\"']*+))",
        is_filled_in,
    ),
    Shape(
        "credential",
        (" -u ", "--user "),
        r" (?:-u|--user) +['\"]?[^\s:]{1,128}:([^\s'\"]++)",
        looks_random,
    ),
    Shape("API key", ("cpk_",), r"(?<![A-Za-z0-9])cpk_[\w.]{20,}"),
    # What HTTP clients say about a key with a stray newline, or a password with a slash.
    Shape(
        "header value",
        ("header value",),
        r"(?:Illegal|Invalid) header value b?['\"]((?:[^'\"\\]|\\.)++)",
        is_filled_in,
    ),
    Shape("password in a URL", ("invalid port",), r"Invalid port: '([^']++)", is_filled_in),
)


_BY_HINT = tuple((hint, shape) for shape in SHAPES for hint in shape.hints)
# Not at the end of a UUID's group, which spells `fc-` once in 64 ids.
_MAY_HAVE_SHAPE = screen((hint for hint, _ in _BY_HINT), followed_by="(?<![0-9a-f]{4}-)")


# A provider that we have not heard of: a short prefix and 40 characters of base62, which is more
# than ids have, or 32 hex digits, a dot and a secret. The APIs' own ids have any length.
_UNKNOWN_KEY = Shape(
    "API key",
    (),
    r"(?<![\w./+-])(?:(?!(?:resp|req|msg|call|rs|fc|item|file|cntr|chatcmpl|cmpl|gen)[_-])"
    r"[a-z][a-z0-9]{1,7}(?:[_-][a-z0-9]{1,7}){0,2}[_-][A-Za-z0-9]{40,}+[\w-]*+"
    r"|[0-9a-f]{32}\.[\w-]{16,}+)",
    _is_mixed,
)
# Its prefilter begins at the separator, so that `re` skips ahead and a trace id does not pass.
_MAY_BE_UNKNOWN_KEY = re.compile(r"[_.-](?:[a-z0-9]{40}|(?<=[0-9a-f]{32}\.))")


def find_shapes(text: str, lowered: str) -> list[Found]:
    hinted: dict[int, Shape] = {}
    if _MAY_HAVE_SHAPE.search(lowered):
        hinted = {id(shape): shape for hint, shape in _BY_HINT if hint in lowered}
    if len(text) > 42 and lowered != text and _MAY_BE_UNKNOWN_KEY.search(lowered):
        hinted[0] = _UNKNOWN_KEY
    if not hinted:
        return []
    return [
        Found(*match.span(match.lastindex or 0), shape.kind)
        for shape in hinted.values()
        for match in shape.regex.finditer(text)
        if shape.confirm(match[match.lastindex or 0])
    ]


_KINDS_OF_KEY = (
    *("api", "access", "secret", "private", "master", "account", "subscription", "signing"),
    *("encryption", "license", "auth", "admin", "client", "upstream", "goog", "functions"),
)
# A name must end in one of these, so `max_tokens` and `api_key_env` are no secrets.
_NAME = (
    r"(?:(?P<password>password|passwd|passphrase|(?<=[;_])pwd)|(?P<header>authorization|cookie)"
    r"|(?P<token>token)|secret|credentials?"
    rf"|(?:{'|'.join(_KINDS_OF_KEY)})[ _.-]?key)"
)
_NAMED = re.compile(
    rf"(?i){_NAME}(?: provided)?"
    r"(?:(?P<pair>['\"], ?(?=b?['\"]))|['\"]?\]?(?P<sign>[ \t]{0,8}(?:=>|[:=])[ \t]{0,8}))"
)
# Far quicker than `_NAMED`, and matches inside each of its matches.
_MAY_BE_NAMED = screen(
    (
        *("password", "passwd", "passphrase", "pwd", "authorization", "cookie", "token", "secret"),
        *("credential", "credentials"),
        *(f"{kind[-1]}key" for kind in (*_KINDS_OF_KEY, *" _.-")),
    ),
    followed_by=r"(?: provided)?[\] \t]{0,9}['\":=]",
)
_MAX_NAME_LENGTH = 24
_KEY_NAME = re.compile(rf"(?i){_NAME}\Z")
_QUOTED = re.compile(r"""\[?b?(?:"((?:[^"\\\n]|\\.)*+)|'((?:[^'\\\n]|\\.)*+))""")
_BARE = re.compile(r"""([^\s"'&,;)}\\]++)""")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|api-?key|key|digest|negotiate)[ \t]+")
_COOKIES = re.compile(r"""((?:[^\s"'=;]++=[^\s"';]*+(?:; ?)?)++)""")
_END_OF_FIELD = re.compile(r"[,;}\r\n]|\Z")
_NUMBER = re.compile(r"[\d.e+-]{1,11}")


def find_named(text: str, lowered: str) -> list[Found]:
    found = []
    position = 0
    while hint := _MAY_BE_NAMED.search(lowered, position):
        earliest = max(hint.start() - _MAX_NAME_LENGTH, position)
        name = _NAMED.search(text, earliest, hint.end() + _MAX_NAME_LENGTH)
        if name is None or name.start() >= hint.end():
            position = hint.end()
            continue
        position = name.end()
        value = _value_at(text, position)
        if value is None:
            continue
        start, end = value.span(value.lastindex or 0)
        if scheme := _SCHEME.match(text, start, end):
            start = scheme.end()
        if _is_secret(name, value, text[start:end]):
            found.append(Found(start, end, "credential"))
        position = end if value.re is not _QUOTED else position
    return found


def _value_at(text: str, position: int) -> re.Match[str] | None:
    if quoted := _QUOTED.match(text, position):
        return quoted
    if text[position : position + 1] in "{[":
        return None
    if scheme := _SCHEME.match(text, position):
        position = scheme.end()
    is_cookie = "cookie" in text[max(position - 10, 0) : position].lower()
    return (is_cookie and _COOKIES.match(text, position)) or _BARE.match(text, position)


def _is_secret(name: re.Match[str], value: re.Match[str], secret: str) -> bool:
    """Syntax marks a value as one; in prose, as in `API key: see the dashboard`, its look must."""
    if name["pair"]:
        # In `"cause": "credential", "next.field": ...` the name is a value, and then comes a key.
        return looks_random(secret) and not value.string.startswith(":", value.end() + 1)
    is_field = value.re is _QUOTED or name["sign"] == "="
    if not is_field and name["sign"].startswith(":") and (name["password"] or name["header"]):
        is_field = _END_OF_FIELD.match(value.string, value.end()) is not None
    if is_field:
        return _holds_secret(name, secret)
    return looks_random(secret) and "(" not in secret and "://" not in secret


def _holds_secret(name: re.Match[str], value: str) -> bool:
    # A model's tokens are short or counted.
    if name["token"] and (len(value) < 6 or _NUMBER.fullmatch(value)):
        return False
    return is_filled_in(value)


@lru_cache(maxsize=4096)
def _secret_name(key: str) -> re.Match[str] | None:
    return _KEY_NAME.search(key)


def is_secret_flag(argument: object) -> bool:
    """Whether the next item of a command line is a credential, as after `--api-key`."""
    if not (isinstance(argument, str) and argument.startswith("-")):
        return False
    return names_secret(argument) or argument.endswith("-key")


def names_secret(key: str) -> bool:
    return _secret_name(key[-40:]) is not None


def is_secret_field(key: str, value: object) -> bool:
    """Whether a mapping's entry is a credential, going by its key."""
    name = _secret_name(key[-40:])
    if name is None or value is None or isinstance(value, bool):
        return False
    if isinstance(value, int | float):
        return bool(name["password"])
    return _holds_secret(name, value) if isinstance(value, str) else True
