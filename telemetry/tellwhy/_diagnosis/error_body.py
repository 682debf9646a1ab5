"""What an error body says: its messages, its codes and the status that it wraps."""

import html
import json
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from tellwhy._scrubbing import scrub

MAX_TEXT = 4000
_MAX_JSON_BYTES = 4 << 20
_MAX_PAGE_BYTES = 64 << 10
_MAX_VALUES = 400
_MAX_MESSAGES = 8
_MAX_CODES = 24
_MAX_CODE_LENGTH = 120

# Field names, as `code_key` spells them.
_MESSAGES = {"message", "msg", "error", "errors", "detail", "details", "title", "raw", "errmsg"}
_MESSAGES |= {"statusmsg", "errormessage", "errormsg", "description", "errordescription"}
_MESSAGES |= {"statusmessage", "faultstring", "originalmessage", "messageen", "cause", "err"}
_CODES = {"code", "type", "status", "reason", "errorcode", "errortype", "statuscode", "httpcode"}
_CODES |= {"limitsource", "quotaid", "finishreason", "nativefinishreason", "errcode", "blockreason"}
_CODES |= {"httpstatus", "httpstatuscode", "upstreamstatus", "name", "errorname", "kind"}
# A completion, or the caller's own request handed back. Neither is evidence.
_NEVER_READ = {"content", "delta", "text", "input", "flaggedinput", "failedgeneration", "body"}
_NEVER_READ |= {"messages", "prompt", "output", "toolcalls", "usage", "ctx", "links", "logprobs"}
_NEVER_READ |= {"system", "instructions", "tools", "functions", "function", "parameters", "schema"}
_NEVER_READ |= {"inputschema", "request", "requestbody", "payload", "contents", "previouserrors"}

_QUOTED_FIELD = re.compile(r"""["'](\w{1,30})["']: ?["']?([\w.:+-]{1,80}+)(?! \w)""")
_FIRST_MESSAGE = re.compile(
    r"""["'](?:message|msg|error|detail)["']\s{0,9}:\s{0,9}(["'])((?:(?!\1)[^\\]|\\.){1,8000}+)"""
)
_OBJECT = re.compile(r"""\s{0,99}(?:\[\s{0,99})?\{\s{0,99}["']""")
_PAGE = re.compile(r"\s{0,999}<[!a-z?]", re.IGNORECASE)
_MARKUP = re.compile(r"<(script|style|svg)\b.*?(?:</\1>|\Z)|<[^<>]*+>", re.IGNORECASE | re.DOTALL)
_ESCAPE = re.compile(r"\\++(?:u([0-9a-fA-F]{4})|([\"'nrt]))?")
_STATUS = re.compile(r"[45][0-9][0-9]")


@lru_cache(maxsize=2048)
def code_key(code: str) -> str:
    return re.sub(r"[\W_]", "", code).lower()


@dataclass
class ErrorBody:
    """`messages` are scrubbed, with the outermost first.

    `codes` stood in fields of their own. `quoted_codes` stood inside a message, where a caller's
    words can stand too. `names_an_error` is true if a field's name says that it holds one.
    """

    messages: list[str] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    quoted_codes: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    is_json: bool = False
    is_page: bool = False
    names_an_error: bool = False

    @property
    def text(self) -> str:
        return " | ".join(self.messages)[:MAX_TEXT]

    @property
    def status(self) -> int | None:
        """The status that a field gives."""
        return min((int(code) for code in self.codes if _STATUS.fullmatch(code)), default=None)

    @property
    def quoted_status(self) -> int | None:
        return min(map(int, filter(_STATUS.fullmatch, self.quoted_codes)), default=None)


def read_error_body(body: bytes) -> ErrorBody:
    error = ErrorBody()
    document = _decode(body)
    if isinstance(document, dict | list):
        error.is_json = True
        for name, value in _values(document, error):
            _note(error, name, value)
        return error
    text = body[:_MAX_PAGE_BYTES].decode("utf-8-sig", "replace")
    if _PAGE.match(text):
        error.is_page = True
        text = " ".join(html.unescape(_MARKUP.sub(" ", text)).split())
    elif _OBJECT.match(text):
        # JSON that is cut short or too large. The rest of it may be a prompt or a completion.
        message = _FIRST_MESSAGE.search(text)
        text = message[2] if message else ""
    _note_message(error, document if isinstance(document, str) else text)
    return error


def read_error_text(message: str, class_name: str) -> ErrorBody:
    """An error that is known only as an exception's text, which may quote the body."""
    error = ErrorBody(codes=[class_name[:_MAX_CODE_LENGTH]] if class_name else [])
    _note_message(error, message)
    return error


def _decode(body: bytes) -> object:
    """As leniently as servers write: half an emoji, `NaN` and a raw newline all pass."""
    if len(body) > _MAX_JSON_BYTES:
        return None
    try:
        return _JSON.decode(body.removeprefix(BOM_UTF8).decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


_JSON = json.JSONDecoder(strict=False)


def _values(document: object, error: ErrorBody) -> Iterator[tuple[str, str]]:
    """Names and values, the shallowest first. A list's items go by the name of the list."""
    queue = deque([("message", document)])
    for _ in range(_MAX_VALUES):
        if not queue:
            return
        name, value = queue.popleft()
        if _names_an_error(name, value):
            error.names_an_error = True
        if isinstance(value, dict):
            queue.extend(_members(value))
        elif isinstance(value, list) and name == "loc":
            yield "param", ".".join(str(part)[:80] for part in value[:8] if part != "body")
        elif isinstance(value, list):
            queue.extend((name, item) for item in value[:20])
        elif type(value) in (str, int, float):
            yield name, str(value)


def _names_an_error(name: str, value: object) -> bool:
    if (
        isinstance(value, dict)
        and "code" in value
        and not value.keys().isdisjoint(("message", "msg"))
    ):
        return True
    if name in ("success", "ok"):
        return value is False
    return bool(value) and (name.startswith("err") or name in ("detail", "fault", "baseresp"))


def _members(value: dict[str, object]) -> Iterator[tuple[str, object]]:
    # A failed response repeats the request, down to the caller's own metadata.
    if "role" in value or "output" in value or value.get("object") == "response":
        value = {name: value.get(name) for name in ("error", "code", "message", "status")}
    for key in islice(value, 50):
        if (name := code_key(key[:40])) not in _NEVER_READ:
            yield name, value[key]


def _note(error: ErrorBody, name: str, value: str) -> None:
    if name in _MESSAGES or (name == "reason" and value.count(" ") > 3):
        _note_message(error, value)
    elif name in _CODES:
        if 0 < len(value) <= _MAX_CODE_LENGTH and len(error.codes) < _MAX_CODES:
            error.codes.append(value)
    elif len(value) <= 200:
        error.fields.setdefault(name, value)


def _note_message(error: ErrorBody, message: str) -> None:
    if len(error.messages) >= _MAX_MESSAGES or sum(map(len, error.messages)) >= MAX_TEXT:
        return
    # Twice what is kept, so that no secret is cut in two before it is scrubbed.
    message = message[: 2 * MAX_TEXT]
    if " " not in message:
        message = message.replace("%20", " ")
    # A relay quotes its upstream's error as JSON or as a Python dict, to any depth.
    if "\\" in message:
        message = _ESCAPE.sub(_unescaped, message)
    message = " ".join(scrub(message).split())[:MAX_TEXT]
    if not message or any(message in earlier for earlier in error.messages):
        return
    error.messages.append(message)
    for key, value in _QUOTED_FIELD.findall(message)[:_MAX_CODES]:
        if (name := code_key(key)) in _CODES:
            error.quoted_codes.append(value)
        elif name not in _MESSAGES:
            error.fields.setdefault(name, value)


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1]:
        return chr(int(escape[1], 16))
    return " " if escape[2] in ("n", "r", "t") else escape[2] or "\\"
