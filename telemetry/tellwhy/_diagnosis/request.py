"""The caller's own text, when an upstream repeats it in an error.

It must not be recorded, and it must not pass for the upstream's words: a caller who names a
parameter "insufficient credits" would otherwise shut a shared connection for everyone.
"""

import re
import string
import unicodedata
from collections.abc import Collection, Iterator
from functools import cached_property

from tellwhy._diagnosis.concepts import unfamiliar_words
from tellwhy._scrubbing import MARK

# About a million tokens. Of a request that no model could take, only each end is searched.
_MAX_SEARCHED_BYTES = 4 << 20
_END_BYTES = 512 << 10
# The budget for all searches of one error. Once it is spent, every search counts as a hit.
_MAX_SCANNED_BYTES = 192 << 20
_BLOCK_BYTES = 16 << 10
_BASE64 = re.compile(rb"[A-Za-z0-9+/\\]{128}")
_ENCODED_RUN = re.compile(r"[A-Za-z0-9+/\\]{16,}")
_WORDS_IN_A_QUOTATION = 5
_LONG_WORD = re.compile(r"[\w-]{16,64}", re.ASCII)
_SHORT_CODE = re.compile(r"[\w.:-]{1,15}", re.ASCII)
_WORD = re.compile(r"[\u2e80-\ud7ff]{1,2}|[^\W\u2e80-\ud7ff]+")
_QUOTED = re.compile(r"""(?<!\w)(['"`])([^\W_].{4,300}?)\1(?!\w)""")
_AFTER_A_COLON = re.compile(r": ([^:|()]{5,80})")
_DELIMITER = re.compile(r"""["`:|\[\](){}<>=\u2018\u201c\u201d\uff1a]|(?<!\w)'|'(?!\w)|\. """)
_MESSAGE_START = re.compile(r""" \| |["'](?:message|msg|error|detail)["']: ?["']""")
_MODEL = re.compile(rb'"model"\s{0,9}:\s{0,9}"([^"]{5,200})"')
_PROMPT_FIELDS = ("content", "text", "description", "system", "instructions", "input", "prompt")

# With n, r and t dropped too, JSON's escapes for white space need no pass of their own.
_DROPPED = (string.punctuation + "nrtNRT").encode() + bytes([0, *range(3, 33), 127])
# What stands for the edge of a JSON string, and for the end of a key.
_EDGE, _KEY_END = b"\x01", b"\x02"
_ASCII = bytes(range(128))
_MAX_REPLACEMENTS = 16
_LOWER = bytes(range(256)).lower()
_FOREIGN_SEPARATORS = re.compile(r"[^\w\x01\x02]+")

_Span = tuple[int, int]


class SentRequest:
    """The body is made searchable only if an error calls for it."""

    def __init__(self, body: bytes | None) -> None:
        body = self._whole = bytes(body or b"")
        if len(body) > 2 * _END_BYTES:
            body = _without_attachments(body)
        self.is_cut = len(body) > _MAX_SEARCHED_BYTES
        if self.is_cut:
            body = body[:_END_BYTES] + body[-_END_BYTES:]
        self._body = body
        self._scanned = 0
        self._searched: dict[bytes, bool] = {b"": False}

    @cached_property
    def model(self) -> str:
        found = _MODEL.search(self._body)
        return " ".join(_unescape(found[1]).replace("\\/", "/").split()) if found else ""

    def has_name(self, name: str) -> bool:
        return f'"{name}"'.encode(errors="replace") in self._body

    def holds(self, piece: str) -> bool:
        return bool(self._body) and self._holds(piece)

    def is_echo(self, code: str) -> bool:
        """Whether an error's code is the caller's text. A short one could be there by chance."""
        if not self._body or code.isdecimal():
            return False
        if _SHORT_CODE.fullmatch(code):
            return self._is_prompt(code)
        return self._holds(code) or self.without_prompt(code) != code

    def repeated(self, text: str, span: _Span, *, about_the_account: bool) -> _Span | None:
        """The caller's own words in or around this span of an error, as far as that can be told.

        A prompt may well hold an error's words by chance, as when someone asks what they mean. So
        an error that is `about_the_account` by its status is believed if it opens with them.
        """
        if not self._body:
            return None
        start, end = span
        opening = max((it.end() for it in _MESSAGE_START.finditer(text, 0, start)), default=0)
        if self.is_cut:
            for quoted in _QUOTED.finditer(text, opening):
                if quoted.start() < start < quoted.end():
                    return quoted.span(2)
        is_held = self._holds(text[start:end])
        if is_held and self._is_string(text[start:end], _KEY_END):
            return span
        if is_held and about_the_account and self._holds(text[opening:end]):
            return None
        for clause in _clauses(text, span):
            is_whole = clause[0] <= start and end <= clause[1]
            piece = text[slice(*clause)]
            if (is_held or not is_whole) and self._holds(piece):
                is_telling = is_whole or (clause[0] > opening and _is_phrase(piece))
                if is_telling or self._is_string(piece, _KEY_END):
                    return clause
        if not is_held:
            return None
        is_late = len(text[opening:start].split()) > 2 and not about_the_account
        is_callers = self._is_string(text[start:end], _EDGE)
        return span if is_callers or (is_late and _is_phrase(text[start:end])) else None

    def without_prompt(self, text: str, names: Collection[str] = ()) -> str:
        """Mask what is quoted from the request: a few words in a row, a long one, or a string.

        `names` are the API's own, and are kept.
        """
        if not self._body:
            return text
        pieces: list[str] = []
        kept_from = 0
        spans = [*self._runs(text), *self._strings(text, names)]
        if self.is_cut:
            # Any of these could come from the part that is not searched.
            spans += unfamiliar_words(text, [*names, self.model, MARK])
        elif len(self._body) < len(self._whole):
            spans += self._from_attachments(text)
        for start, end in sorted(spans):
            if start > kept_from + 1 or not pieces:
                pieces += [text[kept_from:start], MARK]
            kept_from = max(end, kept_from)
        return "".join(pieces) + text[kept_from:]

    def _runs(self, text: str) -> Iterator[_Span]:
        words = [word.span() for word in _WORD.finditer(text)]
        model = _letters(self.model)
        # Any five words in a row hold one of these blocks of three, which saves most searches.
        for block in range(0, len(words) - 2, 3):
            if self._holds(text[words[block][0] : words[block + 2][1]]):
                for first in range(max(block - 2, 0), block + 1):
                    run = words[first : first + _WORDS_IN_A_QUOTATION]
                    piece = text[run[0][0] : run[-1][1]]
                    if len(run) == _WORDS_IN_A_QUOTATION and _letters(piece) not in model:
                        if self._holds(piece):
                            yield run[0][0], run[-1][1]

    def _strings(self, text: str, names: Collection[str]) -> Iterator[_Span]:
        for word in _LONG_WORD.finditer(text):
            if word[0] not in names and word[0] not in self.model and self._holds(word[0]):
                if not self._is_string(word[0], _KEY_END):
                    yield word.span()
        for quoted in _QUOTED.finditer(text):
            is_phrase = " " in quoted[2] or not quoted[2].isascii()
            # What is not searched could be anywhere in the prompt.
            if (self.is_cut or self._holds(quoted[2])) if is_phrase else self._is_prompt(quoted[2]):
                yield quoted.span(2)
        for clause in _AFTER_A_COLON.finditer(text):
            if self._is_prompt(clause[1]):
                yield clause.span(1)

    def _from_attachments(self, text: str) -> Iterator[_Span]:
        for run in _ENCODED_RUN.finditer(text):
            # A slash may be escaped in the request, in the error, or in both.
            longest = max(re.split(r"[/\\]", run[0]), key=len)[:64].encode()
            self._scanned += len(self._whole)
            if self._scanned > _MAX_SCANNED_BYTES or longest in self._whole:
                yield run.span()

    def _holds(self, piece: str) -> bool:
        letters = _letters(piece)
        if letters not in self._searched:
            self._scanned += len(self._letters)
            self._searched[letters] = self._scanned > _MAX_SCANNED_BYTES or letters in self._letters
        return self._searched[letters]

    def _is_string(self, piece: str, ending: bytes) -> bool:
        return _EDGE + _letters(piece) + ending in self._structured

    def _is_prompt(self, piece: str) -> bool:
        """Whether it is a whole prompt or description, however short."""
        value = _KEY_END + _EDGE + _letters(piece) + _EDGE
        if len(value) < 6 or not self._holds(piece):
            return False
        if self._scanned > _MAX_SCANNED_BYTES:
            return True
        self._scanned += len(self._letters) * len(_PROMPT_FIELDS)
        return any(_letters(name) + value in self._structured for name in _PROMPT_FIELDS)

    @cached_property
    def _plain(self) -> bytes:
        body = self._body.replace(b"%20", b"") if b"%" in self._body else self._body
        return _unescape(body).encode() if b"\\u" in body else body

    @cached_property
    def _letters(self) -> bytes:
        return _fold(self._plain)

    @cached_property
    def _structured(self) -> bytes:
        """As `_letters`, but with a mark for where each string and key ends."""
        marked = self._plain.replace(b'\\"', b"").replace(b'":', _KEY_END).replace(b'"', _EDGE)
        return _fold(marked, keep_marks=True)


def _without_attachments(body: bytes) -> bytes:
    """The body with each long stretch of base64 cut down to its ends, if that makes it small."""
    kept: list[bytes] = []
    was_data = False
    for start in range(0, len(body), _BLOCK_BYTES):
        block = body[start : start + _BLOCK_BYTES]
        is_data = bool(_BASE64.match(block)) and block.isascii()
        is_data = is_data and not (b" " in block or b'"' in block)
        # PHP escapes each slash. A block may end between the two.
        if is_data and b"\\" in block:
            is_data = block.count(b"\\", 0, -1) == block.count(b"\\/")
        if not (is_data and was_data):
            kept.append(block)
            if len(kept) * _BLOCK_BYTES > _MAX_SEARCHED_BYTES:
                return body
        was_data = is_data
    return b"".join(kept)


def _clauses(text: str, span: _Span) -> Iterator[_Span]:
    """The stretches between quotes, colons and brackets that the span touches."""
    start = 0
    for delimiter in _DELIMITER.finditer(f"{text}|"):
        if start >= span[1]:
            return
        if delimiter.start() > max(span[0], start):
            yield start, delimiter.start()
        start = delimiter.end()


def _is_phrase(text: str) -> bool:
    return len(_WORD.findall(text.replace("_", " "))) > 1


def _unescape(body: bytes) -> str:
    """Decodes `\\uXXXX`, behind any number of backslashes. The body need not be valid JSON."""
    text = body.decode(errors="ignore")
    if "\\u" not in text:
        return text
    escaped = re.sub(rb"\\\\+", rb"\\", text.encode("raw_unicode_escape"))
    halves = escaped.decode("raw_unicode_escape", "ignore").encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "ignore")


def _letters(text: str) -> bytes:
    return _fold(text.encode(errors="ignore"))


def _fold(text: bytes, *, keep_marks: bool = False) -> bytes:
    """Letters and digits alone, the same in any case, spacing or form of Unicode."""
    dropped = _DROPPED if keep_marks else _DROPPED + _EDGE + _KEY_END
    letters = text.translate(_LOWER, dropped)
    if letters.isascii():
        return letters
    # Most prompts have only a few kinds of other character, and to replace those is far quicker.
    others = set(letters.translate(None, _ASCII).decode(errors="replace"))
    if len(others) > _MAX_REPLACEMENTS or "\ufffd" in others:
        return _fold_unicode(letters.decode(errors="ignore"))
    for other in others:
        if (folded := _fold_unicode(other)) != other.encode():
            letters = letters.replace(other.encode(), folded)
    return letters


def _fold_unicode(text: str) -> bytes:
    # These two ligatures would each decompose into a whole sentence.
    text = unicodedata.normalize("NFKD", text.replace("\ufdfa", "").replace("\ufdfb", ""))
    return _FOREIGN_SEPARATORS.sub("", text.casefold()).encode().translate(None, _DROPPED)
