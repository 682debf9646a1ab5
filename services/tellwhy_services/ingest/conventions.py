"""How each instrumentation marks a model call, and under which names it describes one."""

import re
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import unquote

import msgspec

from tellwhy._internal import PROTOCOLS
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.values import (
    Attributes,
    is_true,
    name_in,
    number_in,
    seconds,
    text_of,
    url_in,
)
from tellwhy_services.store.rows import Row

HTTP_STATUS = "http.response.status_code"
LANGFUSE_TYPE = "langfuse.observation.type"
LITELLM_CALL_ID = "litellm.call_id"
# LiteLLM writes this span only for a call that was served.
LITELLM_SERVED = "raw_gen_ai_request"

_OPERATION = "gen_ai.operation.name"
_MODEL = "gen_ai.request.model"
_NOT_CALLS = frozenset(
    ("execute_tool", "invoke_agent", "create_agent", "invoke_workflow", "execute_task", "retrieval")
)
# LiteLLM names an operation after its own function, and OpenLLMetry after the endpoint.
_OPERATIONS = {
    "acompletion": "chat",
    "completion": "chat",
    "aresponses": "chat",
    "responses": "chat",
    "anthropic_messages": "chat",
    "atext_completion": "text_completion",
    "aembedding": "embeddings",
    "embedding": "embeddings",
    "arerank": "rerank",
}
_OPERATION_OF_KIND = {
    "openinference.span.kind": {"LLM": "chat", "EMBEDDING": "embeddings", "RERANKER": "rerank"},
    LANGFUSE_TYPE: {"generation": "chat", "embedding": "embeddings"},
}
_AI_SDK_OPERATIONS = {
    "doGenerate": "chat",
    "doStream": "chat",
    "doEmbed": "embeddings",
    "doRerank": "rerank",
}
_MARKS = frozenset((_OPERATION, "llm.request.type", "ai.operationId", *_OPERATION_OF_KIND))
# Paths that only providers have, under any prefix. Elsewhere `/messages` may be a mail service's.
_PROVIDER_PATHS = {
    "chat": re.compile(
        r"(?:/chat/completions|[rR]awPredict|/model/.+/(?:converse|invoke)[a-z-]*)$"
    ),
    "generate_content": re.compile(r"[gG]enerateContent$"),
    "embeddings": re.compile(r"(?:/embeddings|[eE]mbedContents?)$"),
}
# Azure, Bedrock and Google name the model in the path.
_MODEL_IN_URL = re.compile(r"/(?:models?|deployments)/([^/]{1,200}?)(?:/|:[A-Za-z]+$)")
_FIRST_OUTPUT_EVENTS = ("First Token Stream Event", "gen_ai.content.completion.chunk")
# Not `urlsplit`, which refuses the brackets of a scrubbed password.
_HOST = re.compile(r"\w+://(?:[^/@]*@)?(\[[\da-fA-F:]+\]|[\w.-]+)")
_SNAPSHOT_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")


class Mark(Enum):
    """What makes a span a call."""

    # Our library's or our gateway's span of one attempt.
    OURS = auto()
    # An instrumentation's span of an SDK call, which may cover several attempts.
    SDK = auto()
    # An HTTP client's span of a request to a model's path.
    HTTP = auto()


class CallFacts(msgspec.Struct, gc=False):
    """What one span tells of a call."""

    operation: str | None = None
    model: str | None = None
    host: str | None = None
    provider: str | None = None
    stream: bool = False
    # In Unix seconds.
    first_output_at: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    request_id: str | None = None


def mark_of(span: Row) -> Mark | None:
    attributes = span["attributes"]
    if names.CALL_OUTCOME in attributes:
        return Mark.OURS
    # LiteLLM describes its call on whichever span is current, the server's included.
    if span["kind"] in ("server", "consumer") and LITELLM_CALL_ID not in attributes:
        return None
    if span["name"] == LITELLM_SERVED:
        return Mark.SDK
    if not _MARKS.isdisjoint(attributes):
        return Mark.SDK if _marked_operation(attributes) else None
    # Older conventions name no operation. A model alone is also on spans that only route.
    if _MODEL in attributes and (span["kind"] == "client" or "gen_ai.system" in attributes):
        return Mark.SDK
    return Mark.HTTP if is_http_client(span) and _called_operation(attributes) else None


def is_http_client(span: Row) -> bool:
    """A mesh's hop is not one: the application's own span, or the next service, has the call."""
    attributes = span["attributes"]
    return (
        span["kind"] == "client"
        and attributes.get("component") != "proxy"
        and not any(name.startswith(("db.", "rpc.", "messaging.")) for name in attributes)
        and (span["failed"] or HTTP_STATUS in attributes or "url.full" in attributes)
    )


def facts_of(span: Row) -> CallFacts:
    attributes = span["attributes"]
    waited = seconds(attributes.get("gen_ai.response.time_to_first_chunk"))
    facts = CallFacts(
        _marked_operation(attributes) or _called_operation(attributes),
        name_in(attributes, _MODEL),
        _host(attributes) if span["kind"] != "server" else None,
        name_in(attributes, "gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system"),
        is_true(
            attributes.get("gen_ai.request.stream")
            or attributes.get("gen_ai.is_streaming")
            or attributes.get("llm.is_streaming")
            or attributes.get("litellm.request.streaming")
        ),
        None if waited is None else span["time"] + waited,
        number_in(attributes, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        number_in(attributes, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        name_in(attributes, names.UPSTREAM_REQUEST_ID, "gen_ai.response.id"),
    )
    if "openinference.span.kind" in attributes:
        _read_openinference(attributes, facts)
    elif LANGFUSE_TYPE in attributes:
        _read_langfuse(span, facts)
    elif "ai.operationId" in attributes:
        _read_ai_sdk(span, facts)
    elif span["name"] == LITELLM_SERVED:
        _read_litellm_answer(attributes, facts)
    elif not facts.model:
        facts.model = _model_in_url(attributes)
    if span["events"] and waited is None:
        times = (event["time"] for event in span["events"] if event["name"] in _FIRST_OUTPUT_EVENTS)
        facts.first_output_at = min(times, default=facts.first_output_at)
    return facts


def has_failed(span: Row) -> bool:
    """The AI SDK marks a stream that broke only by its finish reason."""
    attributes = span["attributes"]
    return bool(
        span["failed"]
        or attributes.get("ai.response.finishReason") == "error"
        or attributes.get("langfuse.observation.level") == "ERROR"
    )


@lru_cache(1024)
def route_operation(method: str, path: str) -> tuple[bool, str | None]:
    """Whether a provider has this route, and its operation. It may be under any prefix."""
    _, version, rest = path.rpartition("/v1/")
    if version and (route := PROTOCOLS.find_route(method, version + rest)[0]):
        return True, route.operation
    operation = next((name for name, one in _PROVIDER_PATHS.items() if one.search(path)), None)
    return (True, operation) if operation and method == "POST" else (False, None)


def _marked_operation(attributes: Attributes) -> str | None:
    if named := name_in(attributes, _OPERATION, "llm.request.type"):
        return None if named in _NOT_CALLS else _OPERATIONS.get(named, named)
    if "ai.operationId" in attributes:
        return _AI_SDK_OPERATIONS.get(str(attributes["ai.operationId"]).rpartition(".")[2])
    for key, operations in _OPERATION_OF_KIND.items():
        if key in attributes:
            return operations.get(str(attributes[key]))
    return None


def _called_operation(attributes: Attributes) -> str | None:
    url, method = url_in(attributes, "url.full"), name_in(attributes, "http.request.method")
    return route_operation(method or "POST", url)[1] if url else None


def _model_in_url(attributes: Attributes) -> str | None:
    found = _MODEL_IN_URL.search(url_in(attributes, "url.full"))
    return text_of(unquote(found[1])) if found else None


def _host(attributes: Attributes) -> str | None:
    if address := name_in(attributes, "server.address"):
        return address
    found = _HOST.match(url_in(attributes, "url.full", "gen_ai.openai.api_base"))
    return found[1].strip("[]").lower() if found else None


def _read_openinference(attributes: Attributes, facts: CallFacts) -> None:
    sent = _json_object(
        attributes.get("llm.invocation_parameters")
        or attributes.get("embedding.invocation_parameters")
    )
    # The model that was asked for comes first: only a success has the one that answered.
    answered = name_in(attributes, "llm.model_name", "embedding.model_name", "reranker.model_name")
    facts.model = facts.model or name_in(sent, "model") or answered
    facts.stream |= sent.get("stream") is True
    facts.input_tokens = facts.input_tokens or number_in(attributes, "llm.token_count.prompt")
    facts.output_tokens = facts.output_tokens or number_in(attributes, "llm.token_count.completion")


def _read_langfuse(span: Row, facts: CallFacts) -> None:
    attributes = span["attributes"]
    # A success has the snapshot that answered, and a failure the alias that was asked for.
    model = name_in(attributes, "langfuse.observation.model.name")
    facts.model = facts.model or (model and _SNAPSHOT_DATE.sub("", model))
    provider, _, kind = span["name"].rpartition("-")
    if kind in _OPERATION_OF_KIND[LANGFUSE_TYPE]:
        facts.provider = facts.provider or provider.lower() or None
    if usage := _json_object(attributes.get("langfuse.observation.usage_details")):
        facts.input_tokens = number_in(usage, "input", "prompt_tokens", "input_tokens")
        facts.output_tokens = number_in(usage, "output", "completion_tokens", "output_tokens")
    if began := name_in(attributes, "langfuse.observation.completion_start_time"):
        facts.stream = True
        with suppress(ValueError, OverflowError):
            facts.first_output_at = datetime.fromisoformat(began.strip('"')).timestamp()


def _read_ai_sdk(span: Row, facts: CallFacts) -> None:
    attributes = span["attributes"]
    facts.model = facts.model or name_in(attributes, "ai.model.id")
    # It appends the API, as in `openai.chat`.
    provider = name_in(attributes, "ai.model.provider")
    facts.provider = provider.partition(".")[0] if provider else facts.provider
    facts.stream = str(attributes["ai.operationId"]).endswith("doStream")
    facts.input_tokens = facts.input_tokens or number_in(attributes, "ai.usage.tokens")
    if (waited_ms := seconds(attributes.get("ai.response.msToFirstChunk"))) is not None:
        facts.first_output_at = span["time"] + waited_ms / 1000


def _read_litellm_answer(attributes: Attributes, facts: CallFacts) -> None:
    """By default this may be a success's only span. It has `llm.PROVIDER.FIELD` for each field."""
    provider = next((name.split(".")[1] for name in attributes if name.startswith("llm.")), None)
    model = name_in(attributes, f"llm.{provider}.model", f"llm.{provider}.modelVersion")
    facts.provider = None if provider == "None" else provider
    facts.model = model and _SNAPSHOT_DATE.sub("", model)


def _json_object(text: object) -> Attributes:
    try:
        return msgspec.json.decode(text, type=Attributes) if isinstance(text, str) else {}
    except (msgspec.DecodeError, RecursionError):
        return {}
