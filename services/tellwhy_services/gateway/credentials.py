"""The keys that a request presents, read as LiteLLM reads them."""

import re
from urllib.parse import unquote_to_bytes

from starlette.types import Scope

from tellwhy_services.gateway.request import RawHeaders

# In LiteLLM's order of preference.
_WITH_SCHEME = (b"x-litellm-api-key", b"authorization")
_WITH_BARE_KEY = (
    *(b"api-key", b"x-api-key", b"x-goog-api-key"),
    *(b"ocp-apim-subscription-key", b"litellm_user_api_key"),
)
_CREDENTIAL = re.compile(rb"(?:bearer|basic)\s|AWS4-HMAC-SHA256", re.IGNORECASE)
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


class KeyHeaders:
    """The headers that may hold a key. The `preferred` one is the forwarding connection's own."""

    def __init__(self, preferred: str | None) -> None:
        self._with_scheme = ((preferred.encode(),) if preferred else ()) + _WITH_SCHEME
        names = dict.fromkeys(self._with_scheme + _WITH_BARE_KEY)
        self._ranks = {name: rank for rank, name in enumerate(names)}

    def presented_keys(self, headers: RawHeaders) -> list[bytes]:
        """The preferred one first. A client may send a sign-in token of its own beside its key."""
        ranks = self._ranks
        found = [(ranks[name], value) for name, value in headers if name in ranks]
        if len(found) > 1:
            found.sort(key=lambda one: one[0])
        return [key for _, value in found[: len(ranks)] if (key := _key_in(value))]

    def with_only(self, key: bytes, headers: RawHeaders) -> RawHeaders:
        """The headers without any other credential, and with `key` in its plain spelling.

        The upstream then cannot see another caller than we did, whichever header it reads.
        """
        carriers = {
            name: b"Bearer " + key if name in self._with_scheme else key
            for name, value in headers
            if name in self._ranks and _key_in(value) == key
        }
        others = (
            (name, value)
            for name, value in headers
            # LiteLLM hands `x-mcp-*` to the caller's MCP servers.
            if name.startswith(b"x-mcp-") or not _CREDENTIAL.match(value)
        )
        return [*(header for header in others if header[0] not in self._ranks), *carriers.items()]


def _key_in(value: bytes) -> bytes:
    if signed := _SIGNATURE.match(value):
        return signed[1]
    return _SCHEMES.sub(b"", value, count=1).strip()
