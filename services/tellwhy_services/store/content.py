"""Which text of received attributes may be stored. Prompts and completions may not.

Instrumentations copy whole requests under names of their own, so no list of forbidden names could
keep them out. Text is kept only under the names that are known to hold none.
"""

import json
import re
from fnmatch import translate
from functools import lru_cache
from typing import Any, Literal

from tellwhy_services.settings.inspector import IngestSection

Attributes = dict[str, Any]
_Rule = Literal["text", "url", "fields", "identifiers", "no text"]

# Those whose values can be more than a short identifier.
_TEXT_NAMES = (
    "tellwhy.*",
    # Errors, which are what we diagnose.
    *("exception", "exception.type", "exception.message", "exception.stacktrace"),
    *("error", "error.message", "error.stack", "error.stack_trace", "otel.status_description"),
    *("detail", "sentence", "langfuse.observation.status_message"),
    # HTTP, RPC and queues.
    *("http.route", "url.path", "url.template", "user_agent.original", "http.user_agent"),
    *("http.status_text", "http.*.header.content?type", "http.*.header.user?agent"),
    *("response_flags", "upstream_cluster*", "node_id", "rpc.service", "rpc.method"),
    *("server.address", "net.peer.name", "messaging.destination.name", "celery.task_name"),
    *("db.query.summary", "operation.name"),
    # Models.
    *("gen_ai.request.model", "gen_ai.response.model", "gen_ai.response.id", "ai.model.id"),
    *("gen_ai.response.finish_reasons", "gen_ai.agent.name", "gen_ai.tool.name"),
    *("llm.model_name", "embedding.model_name", "litellm.model_group", "litellm.provider.model"),
    *("langfuse.observation.model.name", "langfuse.observation.completion_start_time"),
    # Where it ran.
    *("service.name", "service.namespace", "service.version", "deployment.environment*"),
    *("telemetry.sdk.*", "telemetry.distro.*", "otel.scope.*", "otel.library.*", "k8s.*.name"),
    *("host.name", "os.name", "os.description", "os.version", "cloud.resource_id", "aws.*.arn"),
    *("container.name", "container.image.*", "process.runtime.*", "process.executable.*"),
    *("code.file.path", "code.filepath", "code.function", "code.function.name", "code.namespace"),
)
_URL_NAMES = ("url.full", "url.query", "http.url", "http.target", "gen_ai.openai.api_base")
# JSON objects that hold the model, its settings or its token counts, and maybe content too.
_JSON_NAMES = (
    "llm.invocation_parameters",
    "embedding.invocation_parameters",
    "langfuse.observation.model.parameters",
    "langfuse.observation.usage_details",
    "langfuse.observation.cost_details",
)
# A prompt of one word looks like an identifier, and so does a secret among a command's arguments.
_CONTENT_NAME = re.compile(
    r"(?i)(?:^|[._])(?:inputs?|outputs?|prompts?|completions?|messages|contents?|text|documents?"
    r"|instructions?|prediction|candidates|choices|question|answer|arguments?|variables|body"
    r"|command_args|command_line)(?:\.\d+)?$"
)
_IDENTIFIER = re.compile(
    r"[A-Za-z0-9_.:/@=#-]{0,64}|\[\]|\{\}|\[redacted\]|\[\d{1,12} (?:characters?|items) left out\]"
)
_QUERY_VALUE = re.compile(r"(?:(?<=[?&=#])|^)[^?&=#]+")
# More than this could be a prompt in tokens, or an embedding.
_MAX_ITEMS = 16
_MAX_FIELDS = 64
_MAX_DEPTH = 3


class ContentFilter:
    """Applying it to its own result changes nothing."""

    def __init__(self, section: IngestSection) -> None:
        self._ids = {*section.request_id_attributes, *section.account_attributes}
        self._is_kept = re.compile(
            "|".join(map(translate, (*_TEXT_NAMES, *section.keep_attributes)))
        )
        self._rule = lru_cache(4096)(self._rule_for)

    def __call__(self, attributes: Attributes) -> Attributes:
        return {name: self.value(name, value) for name, value in attributes.items()}

    def value(self, name: str, value: Any, depth: int = 0) -> Any:
        if value is None or type(value) in (int, float, bool):
            return value
        rule = self._rule(name[:200])
        if rule == "text":
            return value
        if type(value) is str:
            if rule == "url":
                return _without_query_text(value, is_query=name == "url.query")
            if rule == "fields" and (fields := _json_object(value)) is not None:
                kept = self._fields(fields, depth)
                return value if kept == fields else json.dumps(kept) if type(kept) is dict else kept
            is_kept = _IDENTIFIER.fullmatch(value) and (rule != "no text" or value[:1] in "[{")
            return value if is_kept else _left_out(value)
        if rule == "no text" or depth >= _MAX_DEPTH or not isinstance(value, list | tuple | dict):
            return _left_out(value) if value else value
        if isinstance(value, dict):
            return self._fields(value, depth)
        if len(value) > _MAX_ITEMS:
            return _left_out(value)
        return [self.value(name, item, depth + 1) for item in value]

    def _fields(self, fields: Attributes, depth: int) -> Any:
        if len(fields) > _MAX_FIELDS or not all(map(_IDENTIFIER.fullmatch, fields)):
            return _left_out(fields)
        # The prefix keeps a field such as `error` from the rule of the attribute of that name.
        names = ("gen_ai.request.model" if key == "model" else f"_{key}" for key in fields)
        return {
            key: self.value(name, item, depth + 1)
            for name, (key, item) in zip(names, fields.items(), strict=True)
        }

    def _rule_for(self, name: str) -> _Rule:
        if name in self._ids or self._is_kept.match(name):
            return "text"
        if name in _URL_NAMES:
            return "url"
        if name in _JSON_NAMES:
            return "fields"
        return "no text" if _CONTENT_NAME.search(name) else "identifiers"


def _without_query_text(url: str, *, is_query: bool) -> str:
    path, mark, query = ("", "", url) if is_query else url.partition("?")
    return path + mark + _QUERY_VALUE.sub(_identifier_or_mark, query) if query else url


def _identifier_or_mark(found: re.Match[str]) -> str:
    return found[0] if _IDENTIFIER.fullmatch(found[0]) else _left_out(found[0])


def _json_object(text: str) -> Attributes | None:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _left_out(value: Any) -> str:
    if isinstance(value, list | tuple) and not any(isinstance(item, str | dict) for item in value):
        return f"[{len(value)} items left out]"
    size = len(value) if isinstance(value, str | bytes) else len(str(value))
    return f"[{size} character{'s' * (size != 1)} left out]"
