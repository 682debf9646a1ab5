"""TW005: an upstream's body, an exception's text or a traceback in a response."""

import re
from collections.abc import Iterator

from tellwhy_lint.facts.errors import holds_exception, is_exception
from tellwhy_lint.facts.frameworks import Response
from tellwhy_lint.facts.names import chain_of, last_word, mentions, name_of, snake, vocabulary
from tellwhy_lint.facts.responses import reports_failure, responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.values import Call, Member, Name, Parameter, Value

_TRACEBACKS = vocabulary("format_exc format_exception format_exception_only format_tb format_stack")
_DESCRIBING = vocabulary("describe format message stringify serialize vars")
_VETTED = vocabulary("safe public friendly user customer client generic")
_ERROR_TEXT = vocabulary("message msg args stack strerror reason body stderr output orig dict read")
_BODIES = vocabulary("text content body data json read aread array_buffer aiter_bytes iter_content")
_REQUESTS = vocabulary("fetch post put patch request urlopen send axios got")
_CLIENTS = vocabulary("requests httpx client session http axios got upstream")
_UPSTREAMS = vocabulary("upstream provider response resp reply res")
_NAMED_BODY = re.compile(r"(raw_)?(upstream|provider)_(error_|response_)?(body|text)")
# Fields of a body that say what kind it is, not what the upstream wrote.
_LABELS = vocabulary("id code status type name length count")


def check(source: Source) -> Iterator[Violation]:
    for response in source.facts(responses):
        if leak := next(_leaks(source, response), None):
            yield Violation(response.node, f"{leak} is put into this response.")


def _leaks(source: Source, response: Response) -> Iterator[str]:
    # The helper decides for itself what to say about an exception that it is handed.
    bodies = [
        b for b in response.bodies if not (response.is_envelope and holds_exception(source, b))
    ]
    for value in source.flow.reach(
        bodies, inside=True, stop=lambda each: name_of(each) == "Failure"
    ):
        name = snake(name_of(value))
        if name in _TRACEBACKS or (name == "stack" and isinstance(value, Member)):
            yield "A traceback"
        elif is_exception(source, value) or _is_error_text(source, value):
            yield "An exception's text"
        elif _is_upstream_body(source, value) and reports_failure(source, response):
            yield "An upstream's body"


def _is_error_text(source: Source, value: Value) -> bool:
    if isinstance(value, Call):
        if mentions(source.name(value), _DESCRIBING) and not mentions(source.name(value), _VETTED):
            return not source.redacts(value) and any(holds_exception(source, a) for a in value.args)
        value = value.callee
    while isinstance(value, Member) and not value.name.isidentifier():  # `error.args[0]`
        value = value.owner
    is_text = isinstance(value, Member) and snake(value.name) in _ERROR_TEXT
    return is_text and isinstance(value, Member) and holds_exception(source, value.owner)


def _is_upstream_body(source: Source, value: Value, depth: int = 0) -> bool:
    """`upstream.text`, `await reply.json()`, or a field of one."""
    if isinstance(value, Parameter):
        return _NAMED_BODY.fullmatch(snake(value.name)) is not None
    member = value.callee if isinstance(value, Call) else value
    if not isinstance(member, Member) or last_word(member.name) in _LABELS or depth > 4:
        return False
    if snake(member.name) in _BODIES and _is_upstream(source, member.owner):
        return True
    found = source.flow.reach([member.owner]) if member is value else ()
    return any(_is_upstream_body(source, each, depth + 1) for each in found)


def _is_upstream(source: Source, value: Value) -> bool:
    if last_word(name_of(value)) in ("request", "req") and not isinstance(value, Call):
        return False
    for found in source.flow.reach([value]):
        if isinstance(found, Call):
            *owners, name = source.flow.qualified(found)
            if name in _REQUESTS or mentions("_".join(owners), _CLIENTS):
                return not {"objects", "db", "cache"} & set(chain_of(found))
        elif isinstance(found, Parameter) and "Response" in found.annotation:
            return True
    return isinstance(value, Name | Member) and mentions(value.name, _UPSTREAMS)


RULE = Rule(
    code="TW005",
    name="upstream-detail-leak",
    summary="An upstream's body, an exception's text or a traceback in a response.",
    why="That text can hold keys, hosts and the operator's billing links, and helps no customer.",
    instead="Answer in your own words, and give the text to the log or to `Failure(detail=...)`.",
    bad="""\
try:
    reply = client.post(url)
except httpx.HTTPError as error:
    raise HTTPException(status_code=503, detail=str(error))
""",
    good="""\
try:
    reply = client.post(url)
except httpx.HTTPError as error:
    raise tellwhy.Failure("upstream_unavailable", detail=tellwhy.describe_failure(error))
""",
    check=check,
)
