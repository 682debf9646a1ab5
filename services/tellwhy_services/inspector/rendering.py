"""Templates, which escape everything, and the words that they share with the terminal."""

import json
import re
import shlex
import time
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse

from tellwhy import Code, Reason
from tellwhy._internal import printable
from tellwhy_services.inspector.access import COOKIE
from tellwhy_services.inspector.parameters import Window
from tellwhy_services.queries import formatting
from tellwhy_services.queries.notes import MAX_NOTE_LENGTH
from tellwhy_services.queries.paging import Page
from tellwhy_services.queries.requests import NONE
from tellwhy_services.queries.views import FailurePage
from tellwhy_services.times import in_words, iso

_MAX_VALUE_LENGTH = 8000


class Pager(NamedTuple):
    """`shown` rows of `total` follow the first `offset`. `previous` and `next` are addresses."""

    total: int
    offset: int
    shown: int
    previous: str | None
    next: str | None


def pager_by_cursor(request: Request, page: Page | FailurePage, shown: int) -> Pager:
    kept = {name: value for name, value in request.query_params.items() if value}
    link = partial(_address, "", kept | {"before": "", "after": ""})
    previous = link(after=page.previous or "") if page.offset else None
    return Pager(page.total, page.offset, shown, previous, page.next and link(before=page.next))


def pager_by_offset(path: str, kept: Mapping[str, str], window: Window, total: int) -> Pager:
    start, end = min(window.offset, total), min(window.offset + window.limit, total)
    previous = _address(path, kept, offset=max(start - window.limit, 0)) if start else None
    following = _address(path, kept, offset=end) if end < total else None
    return Pager(total, start, end - start, previous, following)


def address_of(page: str, id_: str) -> str:
    return f"{page}/{quote(id_, safe='')}"


def _address(path: str, kept: Mapping[str, str], **changed: object) -> str:
    query = {name: value for name, value in {**kept, **changed}.items() if value}
    return f"{path}?{urlencode(query)}"


def _prose(text: str | None) -> Markup:
    """What is in backticks is code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text or "")))))


def _hue(result: str | None) -> str:
    """The class that colours it. Another service may send any text as a code."""
    if result in (*Code, "ok", "cancelled"):
        return str(result)
    return "ok" if result == "succeeded" else "failed"


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    # The middle is cut, because a traceback names its exception at the end.
    half = _MAX_VALUE_LENGTH // 2
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:half]} … {text[-half:]}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "ago": lambda moment: formatting.ago(moment, time.time()),
    "age": lambda moment: in_words(time.time() - moment),
    "as_text": _as_text,
    "dollars": formatting.dollars,
    "hue": _hue,
    "in_words": in_words,
    "iso": iso,
    "length_of_time": formatting.length_of_time,
    "duration": formatting.duration,
    "percent": formatting.percent,
    "number": "{:,}".format,
    "prose": _prose,
    "result": formatting.result,
    "segment": partial(quote, safe=""),
    "shell_word": shlex.quote,
}
_templates.globals |= {
    "CODES": list(Code),
    "REASONS": list(Reason),
    "NONE": NONE,
    "MAX_NOTE_LENGTH": MAX_NOTE_LENGTH,
    "time": time.time,
    "formatting": formatting,
}


def render(request: Request, template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    page = _templates.get_template(f"{template}.html")
    known = {
        "page": template,
        "status": HTTPStatus(status),
        "now": time.time(),
        "posted": request.method == "POST",
        "signed_in": COOKIE in request.cookies,
    }
    return HTMLResponse(page.render(known | values), status)
