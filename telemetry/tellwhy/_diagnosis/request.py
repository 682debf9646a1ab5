"""The caller's own text, when an upstream repeats it in an error.

It must not be recorded, and it must not pass for the upstream's words: a caller who names a
parameter "insufficient credits" would otherwise shut a shared connection for everyone.
"""

import json
import re
import string
from functools import cached_property

import msgspec
from msgspec import Raw

from tellwhy._scrubbing import MARK

# How much of each end of a prompt is searched for quotations.
_SEARCHED_BYTES = 512 << 10
_WORDS_IN_A_QUOTATION = 5
_LONG_WORD = 16
_WORD = re.compile(r"[\w-]{1,64}", re.ASCII)
_IDEOGRAPH_OR_WORD = re.compile(r"[\u2e80-\ud7ff]{1,2}|[^\W\u2e80-\ud7ff]+")
_QUOTED = re.compile(r"""(?<!\w)(['"`])(.{6,300}?)\1""")
_SEPARATORS = (string.punctuation + string.whitespace).encode()


class _Fields(msgspec.Struct):
    model: str = ""
    messages: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()


_decode = msgspec.json.Decoder(_Fields).decode


class SentRequest:
    """The body is made searchable only if an error calls for it."""

    def __init__(self, body: bytes | None) -> None:
        self._body = body or b""
        try:
            self._fields = _decode(self._body)
        except (ValueError, RecursionError, msgspec.DecodeError):
            self._fields = _Fields()

    def without_model(self, text: str) -> str:
        model = " ".join(self._fields.model.split())
        return text.replace(model, "-") if len(model) > 4 else text

    def has_key(self, name: str) -> bool:
        return f'"{name}"'.encode() in self._body

    def holds(self, phrase: str) -> bool:
        """Whether the caller wrote this, in any case, spacing or escaping."""
        if not phrase or not self._body:
            return False
        return self._letters is None or _letters(phrase.encode(errors="replace")) in self._letters

    def without_prompt(self, text: str) -> str:
        """Mask what is quoted from the prompt: a few words in a row, a long one, or a string."""
        if not self._prompt:
            return text
        words = [word.span() for word in _IDEOGRAPH_OR_WORD.finditer(text)]
        runs = zip(words, words[_WORDS_IN_A_QUOTATION - 1 :], strict=False)
        spans = [(first[0], last[1]) for first, last in runs]
        spans += [word.span() for word in _WORD.finditer(text) if len(word[0]) >= _LONG_WORD]
        spans += [quoted.span(2) for quoted in _QUOTED.finditer(text) if " " in quoted[2]]
        pieces: list[str] = []
        kept_from = 0
        for start, end in sorted(span for span in spans if self._quotes(text[slice(*span)])):
            if start > kept_from + 1 or not pieces:
                pieces += [text[kept_from:start], MARK]
            kept_from = max(end, kept_from)
        return "".join(pieces) + text[kept_from:]

    def _quotes(self, piece: str) -> bool:
        if piece.isascii():
            found = piece.encode() in self._prompt
            # The name of a field is the API's, not the caller's.
            return found and f'"{piece}":'.encode() not in self._prompt
        escaped = json.dumps(piece)[1:-1].encode()
        return escaped in self._prompt or piece.encode(errors="replace") in self._prompt

    @cached_property
    def _prompt(self) -> bytes:
        whole = b" ".join((self._fields.messages, self._fields.input, self._fields.prompt)).strip()
        if len(whole) > 2 * _SEARCHED_BYTES:
            whole = whole[:_SEARCHED_BYTES] + whole[-_SEARCHED_BYTES:]
        return whole.replace(b"\\n", b" ").replace(b'\\"', b'"')

    @cached_property
    def _letters(self) -> bytes | None:
        """None if the body could hide any phrase."""
        plain = self._body
        if b"\\u" in plain:
            try:
                # As one string, so that a body of a million values builds no million objects.
                quoted = plain.translate(bytes.maketrans(b'"\t\r\n', b"/   "))
                plain = msgspec.json.decode(b'"%b"' % quoted).encode()
            except (ValueError, RecursionError, msgspec.DecodeError):
                return None
        return _letters(re.sub(rb"\\[nrtf]", b"", plain))


def _letters(text: bytes) -> bytes:
    return text.lower().translate(None, _SEPARATORS)
