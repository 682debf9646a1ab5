"""One list of models from those of several connections. There is no I/O here."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from tellwhy._internal import PROTOCOLS
from tellwhy_services.settings.gateway import ConnectionSection

Page = dict[str, Any]

LIST = PROTOCOLS["models"].routes[0]
# We read every page, so that the caller needs only one.
_PAGING = (b"after_id", b"before_id", b"limit")
_GLOB = re.compile(r"[*?\[]")


def first_query(callers: bytes) -> bytes:
    return b"&".join(pair for pair in callers.split(b"&") if pair.partition(b"=")[0] not in _PAGING)


def next_query(query: bytes, page: Page) -> bytes | None:
    """Anthropic's list comes in pages."""
    if page.get("has_more") is not True or not isinstance(last := page.get("last_id"), str):
        return None
    after = f"after_id={quote(last, errors='replace')}".encode()
    return b"&".join(filter(None, (first_query(query), after)))


def merge(lists: Sequence[tuple[ConnectionSection, Sequence[Page]]]) -> Page:
    """What each connection has and may serve, and the names that its config spells out.

    Every list of models is merged so, as Codex and Ollama's clients read `models` and not `data`.
    Of any other field, the first connection's value is kept.
    """
    fields: Page = {}
    merged: dict[str, dict[str, Page]] = {"data": {}}
    for section, pages in lists:
        for field, value in (item for page in pages for item in page.items()):
            fields.setdefault(field, value)
            for model in value if isinstance(value, list) else ():
                if (name := _name_of(model, field)) is not None:
                    kept = merged.setdefault(field, {})
                    if section.serves(name):
                        kept.setdefault(name, model)
    for section, _ in lists:
        for name in section.models:
            if not _GLOB.search(name):
                made_up = {"id": name, "object": "model", "created": 0, "owned_by": ""}
                merged["data"].setdefault(name, made_up)
    ids: list[str | None] = [*merged["data"]] or [None]
    paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return {
        "object": "list",
        **{field: paging.get(field, value) for field, value in fields.items()},
        **{field: list(models.values()) for field, models in merged.items()},
    }


def _name_of(model: object, field: str) -> str | None:
    keys = ("id",) if field == "data" else ("slug", "model", "id", "name")
    names = (model.get(key) for key in keys) if isinstance(model, dict) else ()
    return next((name for name in names if isinstance(name, str)), None)


def find(listing: Page, name: str) -> Page | None:
    return next((model for model in listing["data"] if model["id"] == name), None)
