"""Gateways in front of a provider: how they wrap its errors, and how their own look."""

import re
from collections.abc import Mapping

from tellwhy._diagnosis.error_body import ErrorBody

_LITELLM_PREFIX = re.compile(
    r"(?:litellm\.\w{1,40}: (?:\w{1,40}(?:Error|Timeout): |litellm\.\w{1,40}: ){0,4}"
    r"(?:\w{1,40}(?:Exception|Error)(?: \w{1,40})?(?: -|:) ){0,2})"
)
_CLASS = re.compile(r"\b[A-Z]\w{1,40}Error\b|\bTimeout\b")
_STATUS_PREFIX = re.compile(r"(?:Error code: \d{3} - |Error from provider(?: \(.{1,40}?\))?: )+")
_SUFFIX = re.compile(
    r" ?(?:LiteLLM: model group|LiteLLM Retried|(?<=\.) ?Received Model Group=|No fallback model "
    r"group|model=\S{0,200} context_window_fallbacks=|\((?:request id|tid): ).*"
)
_INNER_MESSAGE = re.compile(r"""["'](?:message|msg|error|detail)["']: ?(["'])""")
_STATUS = r"([45]\d\d)\b(?![.,]\d| ?(?:tokens|char|bytes|ms\b|[>/]))[\]):,\- ]*+"
# As in "HTTP 401" and "API error (429)".
_NAMED_STATUS = re.compile(
    r"\b(?:error code|status(?:[ _]?code)?|HTTP(?: error)?|returned|(?:upstream|api) error)"
    rf"[:= (]{{1,3}}{_STATUS}",
    re.IGNORECASE,
)
# As in "failed: [404]" and "failed: 400 Bad Request".
_BARE_STATUS = re.compile(rf"(?:[\[(]|^|: ){_STATUS}")
_RELAY_WORDS = re.compile(r"upstream|provider|error code|上游", re.IGNORECASE)
_EMPTY_WRAPPER = re.compile(
    r"(?:provider returned error|bad response status code \d+)\W*", re.IGNORECASE
)

# LiteLLM's own masking, and our scrubbing of a span, can take the place of "api_key: <hash>".
_LITELLM_OWN = re.compile(
    r"(?:litellm\.\w+: )?(?:Rate limit exceeded for (?:\w+:|\w*REDACTED|\[redacted\])"
    r"|LiteLLM Rate Limit|Max parallel request|Budget has been exceeded|ExceededBudget)"
)
# LiteLLM's router says this about the providers behind it.
_LITELLM_ROUTER = re.compile(r"No deployments available|All deployments for|no healthy deployment")
_NEW_API_HEADERS = ("x-oneapi-request-id", "x-new-api-version")
_NEW_API_RELAYED = ("upstream_error", "openai_error", "bad_response", "channel:", "do_request_")


def is_relayed(error: ErrorBody, headers: Mapping[str, str]) -> bool:
    """Whether a gateway passes on what happened behind it, rather than its own decision."""
    text = error.text
    if _LITELLM_PREFIX.match(text) or _LITELLM_ROUTER.search(text, 0, 200):
        return not _LITELLM_OWN.match(text) or "LiteLLM: model group" in text
    if any(name.startswith(("llm_provider-", "x-litellm-llm_provider-")) for name in headers):
        return True
    if "x-litellm-model-id" in headers:
        return not _LITELLM_OWN.match(text) and "budget_exceeded" not in error.codes
    # OpenRouter names the provider, and leaves the name null in errors of its own.
    if error.fields.get("providername") or text.startswith("Provider returned error"):
        return True
    # new-api and its forks type their own errors `..._api_error`, and each hop adds a request id.
    hops = text.count("(request id: ")
    if hops > 1 or any(code.startswith(_NEW_API_RELAYED) for code in error.codes):
        return True
    is_new_api = hops or any(name in headers for name in _NEW_API_HEADERS)
    return bool(is_new_api and error.codes) and not any(
        code.endswith("api_error") for code in error.codes
    )


def unwrap(message: str) -> tuple[str, list[str]]:
    """The message without what a relay wrote around it, and the exception classes named there."""
    prefix = _LITELLM_PREFIX.match(message)
    classes = _CLASS.findall(prefix[0]) if prefix else []
    message = message[prefix.end() :] if prefix else message
    if status := _STATUS_PREFIX.match(message):
        message = message[status.end() :]
    return _SUFFIX.sub("", message), classes


def inner_error(text: str) -> tuple[int | None, int, str]:
    """The status that a relay quotes, and where the words of the error behind it begin.

    The third value is the text before that status, if it speaks of another server.
    """
    statuses = [*_NAMED_STATUS.finditer(text)] or [*_BARE_STATUS.finditer(text)][:1]
    openings = (*statuses, *_INNER_MESSAGE.finditer(text))
    start = max((found.end() for found in openings), default=0)
    if not statuses:
        return None, start, ""
    wrapper = _RELAY_WORDS.search(text, 0, statuses[-1].end())
    marker = text[wrapper.start() : statuses[-1].end()] if wrapper else ""
    return int(statuses[-1][1]), start, marker


def providers_message(error: ErrorBody) -> str:
    """What the innermost server said, out of any JSON that a relay has quoted it in."""
    message = next((it for it in error.messages if not _EMPTY_WRAPPER.fullmatch(it)), "")
    if openings := list(_INNER_MESSAGE.finditer(message)):
        quote, message = openings[-1][1], message[openings[-1].end() :]
        message = re.split(rf"""{quote} ?(?:\}}|, ?["']\w+["']:|$)""", message, maxsplit=1)[0]
    return unwrap(message)[0]
