"""Templates, which escape everything, and the words that they share with the terminal."""

import json
import time
from http import HTTPStatus

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse

from tellwhy import Code
from tellwhy._internal import printable
from tellwhy_services.gateway.verdict import dollars
from tellwhy_services.queries import formatting
from tellwhy_services.queries.formatting import FAULT_IN_WORDS
from tellwhy_services.times import in_words, iso

_MAX_VALUE_LENGTH = 2000


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"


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
    "dollars": dollars,
    "in_words": in_words,
    "iso": iso,
    "number": "{:,}".format,
}
_templates.globals |= {"CODES": list(Code), "FAULTS": FAULT_IN_WORDS, "formatting": formatting}


def render(template: str, status: int = 200, **values: object) -> HTMLResponse:
    page = _templates.get_template(f"{template}.html")
    known = {"page": template, "status": HTTPStatus(status), "now": time.time()}
    return HTMLResponse(page.render(known | values), status)
