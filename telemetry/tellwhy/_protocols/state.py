"""Finds the ids of state that a provider keeps, wherever a request or an answer nests them.

The walk happens inside msgspec. `Node` lists the keys under which the protocols nest content, so
free-form JSON, such as a tool's schema or its arguments, is skipped. The keys that hold an id have
marker types, for which msgspec calls `Found.note`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import msgspec

# Values in an id's place that name nothing of any customer's.
_NOT_IDS = ("http://", "https://", "data:", "openai-")


class References(NamedTuple):
    """The stored state that a request names, and whether its own answer will be stored."""

    # The provider looks these up.
    ids: Sequence[str] = ()
    # The provider may look these up too, but the caller may also have made them up.
    bare_items: Sequence[str] = ()
    # These only label content that the request repeats in full.
    labels: Sequence[str] = ()
    # The digest of the last encrypted content, which only the provider that made it can read.
    encrypted: str | None = None
    stores: bool = False
    # For an id, the error details on which the caller's SDK recovers from its loss.
    details_if_unknown: Mapping[str, dict[str, Any]] = MappingProxyType({})


class Id:
    """An id, a list of ids, or an object with an `id`."""


class Resource:
    """An object with an `id`. A bare string in its place is a built-in name, such as a voice."""


class Container:
    """A container's id, or an object that names one or says what to put in a new one."""


class Skills:
    """A list of skills, of which the provider's built-in ones are anyone's to use."""


class Encrypted:
    """Encrypted text, or an object with a `token`."""


class Node(msgspec.Struct, gc=False):
    content: Nested = None
    output: Nested = None
    source: Nested = None
    file: Nested = None
    tools: Nested = None
    add: Nested = None
    replace: Nested = None
    definition: Nested = None
    environment: Nested = None
    input_image_mask: Nested = None

    file_id: Id | None = None
    file_ids: Id | None = None
    vector_store_ids: Id | None = None
    video_id: Id | None = None
    tunnel_id: Id | None = None
    container_id: Id | None = None
    container: Container | None = None
    skills: Skills | None = None
    audio: Resource | None = None
    encrypted_content: Encrypted | None = None


# It takes any shape, because an odd one is the upstream's to judge.
_Scalar: TypeAlias = str | float | bool | None
Nested: TypeAlias = Node | list[Node | _Scalar | list[msgspec.Raw]] | _Scalar


class Found:
    """What one decode has met, in the order of the text. Pass `note` as its `dec_hook`."""

    __slots__ = ("encrypted", "ids")

    def __init__(self) -> None:
        self.ids: list[str] = []
        self.encrypted: list[str] = []

    def note(self, kind: type, value: Any) -> object:
        fields = value if isinstance(value, dict) else {}
        if kind is Encrypted:
            text = fields.get("token", value)
            self.encrypted += [text] if text and isinstance(text, str) else []
        elif kind is Skills:
            for skill in value if isinstance(value, list) else ():
                if isinstance(skill, dict) and skill.get("type") != "anthropic":
                    self._add(skill.get("skill_id"))
        elif fields:
            self._add(fields.get("id"))
            if kind is Container:
                self._add(fields.get("file_ids"))
                self.note(Skills, fields.get("skills"))
        elif kind is not Resource and value != "auto":
            self._add(value)
        return kind()

    def last_digest(self) -> str | None:
        return digest(self.encrypted[-1]) if self.encrypted else None

    def _add(self, value: object) -> None:
        for one in value if isinstance(value, list) else [value]:
            if one and isinstance(one, str) and not one.startswith(_NOT_IDS):
                self.ids.append(one)


def digest(encrypted: str) -> str:
    """The space keeps it from colliding with a real id."""
    return "sha256 " + hashlib.sha256(encrypted.encode(errors="replace")).hexdigest()[:32]
