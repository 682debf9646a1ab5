"""The keys that a request presents, read as LiteLLM reads them."""

import re
from urllib.parse import unquote_to_bytes

from starlette.types import Scope

from tellwhy_services.gateway.request import RawHeaders

# In LiteLLM's order of preference. The first two carry a scheme, and the others the bare key.
_HEADERS = (
    *(b"x-litellm-api-key", b"authorization", b"api-key", b"x-api-key", b"x-goog-api-key"),
    *(b"ocp-apim-subscription-key", b"litellm_user_api_key"),
)
_RANKS = {name: rank for rank, name in enumerate(_HEADERS)}
_WITH_SCHEME = _HEADERS[:2]
_SCHEMES = re.compile(rb"(?:(?:bearer|basic)(?:\s++|$))*+", re.IGNORECASE)
# LangChain's Bedrock client puts the key where AWS has the id of an access key.
_SIGNATURE = re.compile(rb"AWS4-HMAC-SHA256\s+Credential=(?:Bearer\s+)?([^/\s,]+)")


def move_key_out_of_query(scope: Scope) -> None:
    """Gemini's clients may send `?key=`, which LiteLLM prefers to a header on its Gemini routes."""
    # There, `key` is the key that is asked about.
    if scope["path"] == "/key/info":
        return
    kept = []
    for pair in scope["query_string"].split(b"&"):
        name, _, value = pair.partition(b"=")
        if unquote_to_bytes(name) == b"key":
            scope["headers"].append((b"x-goog-api-key", unquote_to_bytes(value)))
        else:
            kept.append(pair)
    scope["query_string"] = b"&".join(kept)


def presented_keys(headers: RawHeaders) -> list[bytes]:
    """The preferred one first. A client may send a sign-in token of its own beside its key."""
    found = [(_RANKS[name], value) for name, value in headers if name in _RANKS]
    if len(found) > 1:
        found.sort(key=lambda one: one[0])
    return [key for _, value in found[: len(_HEADERS)] if (key := _key_in(value))]


def with_only(key: bytes, headers: RawHeaders) -> RawHeaders:
    """The headers without any other credential, and with `key` in its plain spelling.

    An upstream that reads credentials in another way then cannot see another caller than we did.
    """
    carriers = {
        name: b"Bearer " + key if name in _WITH_SCHEME else key
        for name, value in headers
        if name in _RANKS and _key_in(value) == key
    }
    return [*(header for header in headers if header[0] not in _RANKS), *carriers.items()]


def _key_in(value: bytes) -> bytes:
    if signed := _SIGNATURE.match(value):
        return signed[1]
    return _SCHEMES.sub(b"", value, count=1).strip()
