"""Which text of received attributes may be stored. Prompts and completions may not.

Instrumentations copy whole requests under names of their own, so no list of forbidden names could
keep them out. Text is kept only under the names that are known to hold none.
"""

import json
import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import unquote_plus

from tellwhy_services.settings.inspector import IngestSection

Attributes = dict[str, Any]
_Rule = Literal["text", "url", "statement", "fields", "label", "identifiers", "no text"]

# Those whose values can be more than a short identifier, mostly from the semantic conventions.
# No glob takes a whole namespace that an app might use too, such as `thread.*`.
_TEXT_NAMES = """
    tellwhy.* detail sentence
    exception exception.type exception.message exception.stacktrace error error.message error.stack
    error.stack_trace otel.status_description langfuse.observation.status_message
    feature_flag.*error.message rpc.jsonrpc.error_message http.error_message grpc.error_message
    celery.retry.reason

    http.route http.host http.server_name http.status_text http.user_agent url.path url.template
    url.domain user_agent.* browser.brands browser.platform client.address server.address
    source.address destination.address net.host.* net.peer.* net.sock.* network.*.address
    network.*.name dns.answers dns.question.name tls.client.* tls.server.*
    peer.service peer.address response_flags upstream_cluster* node_id istio.* operation.name
    http.*.header.accept* http.*.header.cache?control http.*.header.content?type
    http.*.header.content?encoding http.*.header.content?language http.*.header.user?agent
    http.*.header.date http.*.header.etag http.*.header.forwarded http.*.header.server
    http.*.header.vary http.*.header.via http.*.header.x?forwarded?* http.*.header.*trace*
    next.route next.page next.span_name express.name koa.name fastify.name hook.name plugin.name

    db.name db.namespace db.collection.name db.sql.table db.query.summary db.operation.name
    db.connection_string db.stored_procedure.name db.client.* db.jdbc.* db.instance.id
    rpc.service rpc.method graphql.operation.name graphql.field.* mcp.method.name
    messaging.destination messaging.destination.* messaging.source.* messaging.url
    messaging.client?id messaging.consumer?id messaging.*group* messaging.*routing_key
    messaging.*subscription* messaging.*.id messaging.*ack_id messaging.conversation_id
    celery.task_name celery.hostname celery.origin celery.delivery_info celery.timelimit

    gen_ai.request.model gen_ai.response.model gen_ai.response.id gen_ai.response.finish_reasons
    gen_ai.agent.id gen_ai.agent.name gen_ai.tool.name gen_ai.workflow.name ai.model.id
    llm.model_name embedding.model_name litellm.model_group litellm.provider.model
    langfuse.observation.model.name langfuse.observation.completion_start_time

    service.name service.namespace service.version service.instance.* service.peer.* webengine.*
    deployment.environment* deployment.id deployment.name telemetry.sdk.* telemetry.distro.*
    otel.scope.* otel.library.* otel.component.* cloud.account.id cloud.availability_zone
    cloud.region cloud.resource_id faas.cron faas.document.* faas.id faas.instance faas.invoked_*
    faas.name k8s.*name k8s.*label* k8s.*annotation* k8s.*reason host.cpu.* host.id host.image.*
    host.ip host.mac host.name host.type os.build_id os.description os.name os.version thread.name
    device.manufacturer device.model.* cloudfoundry.* cicd.pipeline.* vcs.repository.* vcs.ref.*
    artifact.filename artifact.purl geo.locality.name enduser.role enduser.scope user.roles
    feature_flag.key feature_flag.provider.name feature_flag.*variant
    container.id container.name container.image.* container.label* container.runtime*
    cloudevents.event_id cloudevents.event_source cloudevents.event_subject cloudevents.event_type
    aws.*arn aws.*arns aws.ecs.* aws.log.* aws.s3.* aws.*request_id aws.queue_url aws.sqs.queue.url
    aws.dynamodb.attribute* aws.dynamodb.consumed_capacity aws.dynamodb.*index*
    aws.dynamodb.projection aws.dynamodb.table_names az.namespace azure.cosmosdb.*
    azure.resource_* gcp.apphub* gcp.cloud_run.* gcp.gce.*
    process.command process.executable.* process.runtime.* process.owner process.working_directory
    code.file.path code.filepath code.function code.function.name code.namespace code.stacktrace
    file.name file.path file.directory log.file.* logger logger.name event.name test.*.name
""".split()  # noqa: SIM905
_URL_NAMES = (
    *("url.full", "url.original", "url.query", "http.url", "http.target"),
    *("http.request.header.referer", "http.response.header.location", "gen_ai.openai.api_base"),
)
_STATEMENT_NAMES = ("db.statement", "db.query.text", "graphql.document", "graphql.source")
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
    r"(?i)(?:^|[._-])(?:inputs?|outputs?|prompts?|completions?|messages|contents?|text|documents?"
    r"|instructions?|prediction|candidates|choices|question|answer|arguments?|variables|body"
    r"|payload|command_args|command_line)(?:\.\d+)?$"
)
# Under these, an identifier may be up to three words, such as "Pro (annual)".
_LABEL_NAME = re.compile(
    r"(?i)(?:^|[._])(?:name|plan|tier|type|kind|status|state|role|team|org|organi[sz]ation|tenant"
    r"|company|region|country|city|env|environment|version|category|feature|variant|queue)$"
)
_LABEL = re.compile(r"[\w.:/()&+,'-]{1,24}(?: [\w.:/()&+,'-]{1,24}){0,2}", re.ASCII)
_MARK = r"\[redacted\]|\[\d{1,12} (?:characters?|items) left out\]"
_IDENTIFIER = re.compile(
    r"[A-Za-z0-9_.:/@=#$-]{0,64}(?:\+[a-z0-9.]{1,12})?|\[\]|\{\}|(?:sha\d+:)?[0-9a-f]{64,128}"
    r"|(?:https?://|arn:)[A-Za-z0-9_.:/-]{1,300}"
    rf'|"?\d{{4}}-\d\d-\d\d[ T][0-9:.+Z-]{{5,24}}"?|{_MARK}'
)
# SQL, GraphQL or JSON. Its keyword is not capitalised, as the first word of a prompt would be.
_SQL_VERBS = (
    "select insert update delete with merge replace upsert call exec execute explain create alter "
    "drop truncate begin commit rollback savepoint release pragma show copy lock declare fetch "
    "listen vacuum analyze"
).replace(" ", "|")
_QUERY_LANGUAGE = re.compile(
    rf"\s*+(?:(?:--.*+|/\*(?s:.*?)\*/)\s*+)*+\(?(?:(?:{_SQL_VERBS.upper()}|MATCH)\b|(?:\w+ )?\{{"
    r"|SET (?:\w+ ){1,2}(?:=|TO) |SET (?:SESSION|TRANSACTION|TIME ZONE) "
    r"|(?:query|mutation|subscription) ?\w* ?[({]"
    r"|select\s(?s:.*?)(?:\sfrom\s|\()|insert into |update \S+ set |delete from |with \S+ as ?\("
    r"|(?:create|alter|drop) (?:table|index) )"
)
# Dialects disagree on whether \' ends a string, so such a string takes all that follows it.
_LITERAL_OR_COMMENT = re.compile(
    r"""(')((?:[^'\\]|''|\\[^'])*+)(')"""
    r"""|(")(?!"")((?:[^"\\]|\\.|"")*+)(")"""
    r"|(?P<open3>\$[A-Za-z_]{0,30}\$)(.*?)((?P=open3)|\Z)"
    r"|(/\*)(.*?)(\*/|\Z)"
    r"|(--)([^\n]*+)()"
    r"""|(['"])(.*)()""",
    re.DOTALL,
)
# Placeholders, patterns, a JSON path, and the tags that sqlcommenter appends.
_SYMBOLS = re.compile(
    r"[ -/:-@\[-`{-~]{0,16}|%?[\w$.-]{1,64}%?|%\(\w+\)s|(?:\w+='[^'\s]*+',?)++| name: \w+ :\w+",
    re.ASCII,
)
# A key-value store's command and key, and the placeholders that instrumentations leave for values.
_COMMAND = re.compile(
    rf"(?:[A-Z][A-Z._]+|[a-z]+(?= [^ ]+(?: [?\[]|$)|$))(?: [\w.:/@=#{{}}*?-]{{1,200}})?"
    rf"(?: (?:\?|-?\d+|[EPN]X|\[\d+ other arguments\]|{_MARK}))*+(?= |$)",
    re.ASCII,
)
_CONTENT_EVENT = re.compile(rf"{_CONTENT_NAME.pattern}|^(?:gen_ai|llm|ai|agent)\.")
_MESSAGE_KEYS = {"message", "msg", "event"}
_QUERY_VALUE = re.compile(r"(?:(?<=[?&=#])|^)[^?&=#]+")
# More than this could be a prompt in tokens, or an embedding.
_MAX_ITEMS = 16
_MAX_FIELDS = 64
_MAX_DEPTH = 3


def _matcher(globs: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, globs)) or "(?!)").match


_is_known = _matcher(name for name in _TEXT_NAMES if "*" in name or "?" in name)


class ContentFilter:
    """Applying it to its own result changes nothing."""

    def __init__(self, section: IngestSection) -> None:
        self._ids = {*section.request_id_attributes, *section.account_attributes}
        self._is_kept = _matcher(section.keep_attributes)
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
            if rule == "statement":
                return _without_literals(value)
            if rule == "label" and _LABEL.fullmatch(value):
                return value
            if rule == "fields" and (fields := json_object(value)) is not None:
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

    def keeps_identifiers(self, name: str) -> bool:
        return self._rule(name[:200]) != "no text"

    def body(self, body: Any, event_name: str) -> Any:
        """A log record's. A map holds more attributes, beside the message of a structured line."""
        if isinstance(body, dict):
            message = {} if event_name else {key: body[key] for key in _MESSAGE_KEYS & body.keys()}
            return self(body) | {key: one for key, one in message.items() if type(one) is str}
        # .NET and Rust give ordinary lines an event name too.
        is_message = type(body) is str and not _CONTENT_EVENT.search(event_name)
        return body if is_message else self.value("_data", body)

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
        if name in self._ids or name in _TEXT_NAMES or self._is_kept(name):
            return "text"
        if name in _STATEMENT_NAMES:
            return "statement"
        if name in _URL_NAMES:
            return "url"
        if name in _JSON_NAMES:
            return "fields"
        if _CONTENT_NAME.search(name):
            return "no text"
        if _is_known(name):
            return "text"
        return "label" if _LABEL_NAME.search(name) else "identifiers"


def _without_literals(statement: str) -> str:
    """A statement that stores or searches for a prompt has it among its values."""
    if _QUERY_LANGUAGE.match(statement):
        return _LITERAL_OR_COMMENT.sub(_literal_or_mark, statement)
    if _IDENTIFIER.fullmatch(statement):
        return statement
    if not (command := _COMMAND.match(statement)):
        return _left_out(statement)
    values = statement[command.end() + 1 :]
    return f"{command[0]} {_left_out(values)}" if values else statement


def _literal_or_mark(found: re.Match[str]) -> str:
    opening, text, closing = (group for group in found.groups() if group is not None)
    is_kept = _IDENTIFIER.fullmatch(text) or _SYMBOLS.fullmatch(text)
    return found[0] if is_kept else opening + _left_out(text) + closing


def _without_query_text(url: str, *, is_query: bool) -> str:
    path, mark, query = ("", "", url) if is_query else url.partition("?")
    return path + mark + _QUERY_VALUE.sub(_identifier_or_mark, query) if query else url


def _identifier_or_mark(found: re.Match[str]) -> str:
    is_kept = _IDENTIFIER.fullmatch(unquote_plus(found[0]).replace(",", "."))
    return found[0] if is_kept else _left_out(found[0])


def json_object(text: str) -> Attributes | None:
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
