"""What an error body says: its words, its codes and the status that it wraps."""

import contextlib
import html
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

import msgspec

from tellwhy._scrubbing import scrub

_MAX_TEXT = 4000
_MAX_PAGE_BYTES = 64 << 10
_MAX_VALUES = 400

# Field names, as `code_key` spells them.
_WORDS = {"message", "msg", "error", "errors", "detail", "details", "title", "raw"}
_WORDS |= {"statusmsg", "errormessage", "errormsg", "errmsg", "description", "errordescription"}
_CODES = {"code", "type", "status", "reason", "errorcode", "errortype", "statuscode", "httpcode"}
_CODES |= {"limitsource", "quotaid", "finishreason", "errcode"}
# A completion, or the caller's own request handed back. Neither is evidence.
_NEVER_READ = {"content", "delta", "text", "input", "flaggedinput", "failedgeneration", "body"}
_NEVER_READ |= {"messages", "prompt", "output", "toolcalls", "usage", "ctx", "links", "logprobs"}

_QUOTED_FIELD = re.compile(r"""["'](\w{1,30})["']: ?["']?([\w.:+-]{1,80})""")
_QUOTED_STATUS = re.compile(r"\b(?:error code|status(?: code)?|HTTP)[:= ]+([45]\d\d)\b", re.I)
_PAGE = re.compile(r"\s*<[!a-z?]", re.IGNORECASE)
_MARKUP = re.compile(r"<(script|style|svg)\b.*?(?:</\1>|\Z)|<[^<>]*>", re.IGNORECASE | re.DOTALL)


def code_key(code: str) -> str:
    return re.sub(r"[\W_]", "", code).lower()


@dataclass
class Report:
    """`status` is the innermost one. `words` are scrubbed, with the outermost message first."""

    status: int
    words: list[str] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    is_json: bool = False
    is_page: bool = False

    @property
    def text(self) -> str:
        return " | ".join(self.words)[:_MAX_TEXT]


def read_report(status: int, body: bytes) -> Report:
    report = Report(status)
    document = None
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        document = msgspec.json.decode(body.decode("utf-8-sig", "replace"))
    if isinstance(document, dict | list):
        report.is_json = True
        for name, value in _values(document):
            _note(report, name, value)
    else:
        text = body[:_MAX_PAGE_BYTES].decode("utf-8-sig", "replace")
        if _PAGE.match(text):
            report.is_page = True
            text = html.unescape(_MARKUP.sub(" ", text))
        _note_words(report, document if isinstance(document, str) else text)
    report.status = _innermost_status(report)
    return report


def _values(document: object) -> Iterator[tuple[str, str]]:
    """Names and values, the shallowest first. A list's items go by the name of the list."""
    queue = deque([("error", document)])
    for _ in range(_MAX_VALUES):
        if not queue:
            return
        name, value = queue.popleft()
        if isinstance(value, dict) and "role" not in value:
            named = ((code_key(key[:40]), value[key]) for key in list(value)[:50])
            queue.extend(pair for pair in named if pair[0] not in _NEVER_READ)
        elif isinstance(value, list) and name == "loc":
            yield "param", ".".join(str(part)[:80] for part in value[:8] if part != "body")
        elif isinstance(value, list):
            queue.extend((name, item) for item in value[:20])
        elif type(value) in (str, int, float):
            yield name, str(value)


def _note(report: Report, name: str, value: str) -> None:
    if name in _WORDS and len(report.words) < 8:
        _note_words(report, value)
    elif name in _CODES and len(value) <= 120:
        report.codes.append(value)
    elif len(value) <= 200:
        report.fields.setdefault(name, value)


def _note_words(report: Report, words: str) -> None:
    # Twice what is kept, so that no secret is cut in two before it is scrubbed.
    words = words[: _MAX_PAGE_BYTES if report.is_page else 2 * _MAX_TEXT]
    if " " not in words and "%20" in words:
        words = unquote(words)
    # A relay quotes its upstream's error as JSON or as a Python dict, to any depth.
    words = re.sub(r"\\+([\"'n]|(?=u[0-9a-f]{4}))?", _unescaped, words)
    words = " ".join(scrub(words).split())[:_MAX_TEXT]
    if words and not any(words in earlier for earlier in report.words):
        report.words.append(words)
        for name, value in _QUOTED_FIELD.findall(words):
            if code_key(name) not in _WORDS:
                _note(report, code_key(name), value)


def _unescaped(escape: re.Match[str]) -> str:
    return " " if escape[1] == "n" else escape[1] or "\\"


def _innermost_status(report: Report) -> int:
    """A 200 or a relay's 5xx says less than a status quoted inside it."""
    if 300 <= report.status < 500:
        return report.status
    quoted = [code for code in report.codes if re.fullmatch(r"[45]\d\d", code, re.ASCII)]
    if not report.is_page:
        quoted += _QUOTED_STATUS.findall(report.text)
    return min(map(int, quoted), default=report.status)
