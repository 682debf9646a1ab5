"""Reading JSON as leniently as Python's SDKs do, at a cost that its shape cannot inflate."""

import json
import re
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

# What a JSON decoder raises for text that is not the JSON that was asked for.
UNDECODABLE = (ValueError, RecursionError)
NOT_JSON = object()
# No list is read past this many items in order to judge an answer.
MAX_ITEMS = 4096
MAX_REQUEST_VALUES = 500_000

_MAX_CONTAINERS = 20_000
_MAX_SAMPLE_DEPTH = 8
_TOO_MANY_VALUES = re.compile(
    rb'(?:(?:[^"{\[,]++|"(?:[^"\\]++|\\.)*+")*+[{\[,]){%d}+' % MAX_REQUEST_VALUES
)
_NOT_A_NUMBER = re.compile(rb"(?:NaN|Infinity)(?=\s{0,80}+[,\]}])")
# Each replacement costs 200 bytes, and a body has room for millions.
_MAX_NON_NUMBERS = 100_000


def parse_json(text: bytes, fields: Any = Any) -> Any:
    """With NaN, half an emoji or a byte order mark. It gives `NOT_JSON` for anything else."""
    try:
        return decoder(fields)(text)
    except UNDECODABLE:
        try:
            return json.loads(text.decode(json.detect_encoding(text), "replace"))
        except UNDECODABLE:
            return NOT_JSON


def sample_json(text: bytes, fields: Any = Any) -> Any:
    """The same, but of a text with very many objects only the first ones are built."""
    if len(text) < 3 * _MAX_CONTAINERS or _containers(text) <= _MAX_CONTAINERS:
        return parse_json(text, fields)
    try:
        return _Sampler().build(text.lstrip(b" \t\r\n\xef\xbb\xbf"))
    except UNDECODABLE:
        pass
    try:
        repaired = as_strict_json(text.decode("utf-8-sig", "replace").encode())
        return _Sampler().build(repaired.lstrip())
    except UNDECODABLE:
        return NOT_JSON


def has_too_many_values(request: bytes) -> bool:
    return len(request) > MAX_REQUEST_VALUES and _TOO_MANY_VALUES.match(request) is not None


def as_strict_json(text: bytes) -> bytes:
    """A copy that msgspec can read. Lenient writers send NaN, and lone surrogates."""
    # Both replacements are outside ASCII, so no name that we look for can appear or vanish.
    whole = text.replace(b"\\ud", b"\\uf").replace(b"\\uD", b"\\uf")
    if 0 < whole.count(b"NaN") + whole.count(b"Infinity") <= _MAX_NON_NUMBERS:
        return _NOT_A_NUMBER.sub(b"0", whole)
    return whole


@cache
def decoder(fields: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(fields).decode


class _Sampler:
    """Builds a document until its budget of containers is spent. What is left becomes null."""

    def __init__(self) -> None:
        self._budget = _MAX_CONTAINERS

    def build(self, text: bytes, depth: int = 0) -> Any:
        size = _containers(text) if text.startswith((b"{", b"[")) else 0
        if size <= max(self._budget, 0):
            self._budget -= size
            return msgspec.json.decode(text)
        if self._budget <= 0 or depth == _MAX_SAMPLE_DEPTH:
            return None
        self._budget -= 1
        if text.startswith(b"["):
            items = msgspec.structs.astuple(decoder(_list_head())(text))
            return [self.build(bytes(item), depth + 1) for item in items if len(item)]
        members = islice(decoder(dict[str, Raw])(text).items(), MAX_ITEMS)
        # Shortest first, so that `error` and `usage` are read before the budget is spent.
        by_length = sorted(members, key=lambda member: len(member[1]))
        return {key: self.build(bytes(value), depth + 1) for key, value in by_length}


@cache
def _list_head() -> type[msgspec.Struct]:
    """An array-like struct skips the items for which it has no field."""
    fields = [(f"item{place}", Raw, Raw()) for place in range(128)]
    return msgspec.defstruct("ListHead", fields, array_like=True)


def _containers(text: bytes) -> int:
    """An upper bound, as brackets inside strings count too."""
    return text.count(b"{") + text.count(b"[")
