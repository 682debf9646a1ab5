"""One list of models from those of several connections. There is no I/O here."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from tellwhy._internal import PROTOCOLS, parse_json
from tellwhy_services.settings.gateway import ConnectionSection

Page = dict[str, Any]

LIST = PROTOCOLS["models"].routes[0]
HEADERS = ((b"content-type", b"application/json"),)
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


def read_page(body: bytes) -> Page:
    page = parse_json(body)
    return page if isinstance(page, dict) else {}


def merge(lists: Sequence[tuple[ConnectionSection, Sequence[Page]]]) -> Page:
    """What each connection has and may serve, and the names that its config spells out."""
    found: dict[str, Page] = {}
    for section, pages in lists:
        for page in pages:
            for model in page["data"] if isinstance(page.get("data"), list) else ():
                name = model.get("id") if isinstance(model, dict) else None
                if isinstance(name, str) and section.serves(name):
                    found.setdefault(name, model)
    for section, _ in lists:
        for name in section.models:
            if not _GLOB.search(name):
                found.setdefault(
                    name, {"id": name, "object": "model", "created": 0, "owned_by": ""}
                )
    listing: Page = {"object": "list"}
    match lists:
        case [(section, [page])] if section.models == ("*",):
            # Nothing was left out, so whatever else the upstream says of its models still holds.
            listing = page
    listing |= {"data": list(found.values())}
    return listing | {"has_more": False} if "has_more" in listing else listing


def find(listing: Page, name: str) -> Page | None:
    return next((model for model in listing["data"] if model["id"] == name), None)


def encode(document: Page) -> bytes:
    return json.dumps(document).encode()
