"""Calls to a model or to an HTTP API, as opposed to downloads and health checks."""

import re

from tellwhy_lint.facts.names import chain_of, mentions, name_of, snake, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.values import Call, Member, Value

HTTP_METHODS = vocabulary("get post put patch delete request send stream")
_SCRIPT_CLIENTS = vocabulary("fetch axios")
_CLIENTS = vocabulary("axios httpx requests aiohttp client session http")
_NOT_HTTP = vocabulary("db redis cache")
_MODEL_CALL = re.compile(
    r"(?:completions|messages|responses|embeddings|images|speech|transcriptions)"
    r"\.(?:create|stream|parse|generate)$|(?:^|\.)generate_content\w*$|litellm\.a?(?:completion|embedding)$"
    r"|^(?:ai\.)?(?:a?completion|(?:generate|stream)_(?:text|object)|embed_many)$"
    r"|(?:llm|model|chain|agent)\.a?(?:invoke|stream)$"
)
_SENDS = re.compile(r"(?i)\b(?:post|put|patch|delete|body)\b|auth|key|token")
_API_ADDRESS = re.compile(r"(?i)\bapi|api\b|/v\d")
_FILE_OR_PROBE = re.compile(
    r"(?i)\.(?:json|ya?ml|txt|md|html|xml|csv|zip|gz|pdf|png|jpg|svg)['\"`?]"
    r"|health|ping\b|readyz?\b|livez|download|[\"']HEAD[\"']"
)
_FIRST_READ = re.compile(rb"\.(json|data|arrayBuffer|blob|content|a?iter_\w+|read)\b")
_LOOK_AHEAD = 1500


def is_model_call(source: Source, call: Call) -> bool:
    return _MODEL_CALL.search(".".join(map(snake, source.flow.qualified(call)))) is not None


def is_request(source: Source, call: Call) -> bool:
    *owners, method = source.flow.qualified(call)
    if method == "default" and owners:  # `require("node-fetch").default`
        method = owners[-1]
    if (
        not source.is_python
        and snake(method).partition("_with")[0].split("_")[-1] in _SCRIPT_CLIENTS
    ):
        return True
    if method not in HTTP_METHODS:
        return method == "urlopen"
    clients = source.flow.origins(call.callee.owner) if isinstance(call.callee, Member) else []
    makers = (name for each in clients for name in source.flow.qualified(each))
    receiver = "_".join([*owners, *makers])
    is_orm = name_of(next(iter(call.args), Value())).istitle()  # `session.get(Job, id)`
    return mentions(receiver, _CLIENTS) and not mentions(receiver, _NOT_HTTP) and not is_orm


def is_api_request(source: Source, request: Call) -> bool:
    """Whether it sends something or a credential, names an API, or is read as JSON."""
    text, scope = source.reader.text(request.node), source.scopes.around(request.node)
    if chain_of(request)[-1] in ("post", "put", "patch") or re.search("[\"']POST[\"']", text):
        return True
    if _FILE_OR_PROBE.search(f"{scope.name} {text}"):
        return False
    end = request.node.end_byte
    read = _FIRST_READ.search(source.reader.source, end, min(end + _LOOK_AHEAD, scope.end))
    if read and read[1] in (b"arrayBuffer", b"blob", b"content"):
        return False
    is_json = read is not None and read[1] in (b"json", b"data")
    return is_json or bool(_SENDS.search(text) or _API_ADDRESS.search(text))
