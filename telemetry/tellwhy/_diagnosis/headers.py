"""What the headers of an upstream's answer say."""

import re
from collections.abc import Mapping

Headers = Mapping[str, str]

# In order of preference: a CDN's id is the last resort.
_REQUEST_ID_HEADERS = (
    "x-generation-id",
    "x-request-id",
    "request-id",
    "x-amzn-requestid",
    "apim-request-id",
    "x-ms-request-id",
    "x-goog-request-id",
    "x-litellm-call-id",
    "x-oneapi-request-id",
    "mistral-correlation-id",
    "x-kong-request-id",
    "x-ds-trace-id",
    "x-siliconcloud-trace-id",
    "x-correlation-id",
    "x-trace-id",
    "trace-id",
    "cf-ray",
)
_REQUEST_ID = re.compile(r"[A-Za-z0-9][\w.:=+/@|-]{0,199}", re.ASCII)
_PLACEHOLDER = re.compile(r"null|none|nil|undefined|unknown|n/a|[0-]+", re.IGNORECASE)


def lower_names(headers: Headers | None) -> dict[str, str]:
    """Text headers by their lower-case names. Of repeated ones, the first counts."""
    found: dict[str, str] = {}
    for name, value in (headers or {}).items():
        if isinstance(name, str) and isinstance(value, str):
            found.setdefault(name.lower(), value.strip())
        elif value is not None:
            found.setdefault(_text(name).lower(), _text(value).strip())
    return found


def upstream_request_id(lowered: Headers) -> str | None:
    """The provider's own id for a request, to quote to its support. It need not be unique."""
    for name in filter(lowered.__contains__, _REQUEST_ID_HEADERS):
        # Client libraries join a repeated header with commas.
        value = lowered[name].partition(",")[0].strip()
        if _REQUEST_ID.fullmatch(value) and not _PLACEHOLDER.fullmatch(value):
            return value
    return None


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
