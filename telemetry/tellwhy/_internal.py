"""What our own services need beyond the front door. Nothing here is stable for anyone else.

Names load on first use, as those of the front door do.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tellwhy import _attributes
    from tellwhy._asgi.record import ConnectionFailure as ConnectionFailure
    from tellwhy._asgi.record import Payload as Payload
    from tellwhy._asgi.record import RequestRecord as RequestRecord
    from tellwhy._asgi.record import UpstreamCall as UpstreamCall
    from tellwhy._asgi.upstream import KEEP_ALIVE_S as KEEP_ALIVE_S
    from tellwhy._attributes import CANCELLED as CANCELLED
    from tellwhy._attributes import ERROR_CODE as ERROR_CODE
    from tellwhy._attributes import ERROR_KIND as ERROR_KIND
    from tellwhy._attributes import ERROR_TYPE as ERROR_TYPE
    from tellwhy._attributes import REQUEST_ID as REQUEST_ID
    from tellwhy._attributes import record_failure as record_failure
    from tellwhy._context import RequestContext as RequestContext
    from tellwhy._context import current_request as current_request
    from tellwhy._diagnosis.envelope import failure_from_reader as failure_from_reader
    from tellwhy._diagnosis.exceptions import diagnose_transport as diagnose_transport
    from tellwhy._diagnosis.headers import upstream_request_id as upstream_request_id
    from tellwhy._diagnosis.response import ResponseReader as ResponseReader
    from tellwhy._diagnosis.response import parse_json as parse_json
    from tellwhy._errors.describe import transport_code as transport_code
    from tellwhy._errors.failure import DEFAULT_WAIT_S as DEFAULT_WAIT_S
    from tellwhy._errors.failure import MAX_RETRY_WAIT_S as MAX_RETRY_WAIT_S
    from tellwhy._errors.failure import render_sentence as render_sentence
    from tellwhy._errors.failure import wait_in_words as wait_in_words
    from tellwhy._errors.failure import wait_seconds as wait_seconds
    from tellwhy._errors.reasons import REASONS as REASONS
    from tellwhy._errors.reasons import Fault as Fault
    from tellwhy._errors.reasons import GatewayReason as GatewayReason
    from tellwhy._errors.reasons import summarise as summarise
    from tellwhy._errors.reasons import what_to_check as what_to_check
    from tellwhy._errors.reasons import whose_fault as whose_fault
    from tellwhy._errors.verdict import Key as Key
    from tellwhy._errors.verdict import Plan as Plan
    from tellwhy._errors.verdict import dollars as dollars
    from tellwhy._errors.verdict import entry_for as entry_for
    from tellwhy._errors.verdict import failure_for as failure_for
    from tellwhy._errors.verdict import lacks_route as lacks_route
    from tellwhy._errors.verdict import refusal as refusal
    from tellwhy._protocols import PROTOCOLS as PROTOCOLS
    from tellwhy._protocols import find_route as find_route
    from tellwhy._protocols.protocol import Completion as Completion
    from tellwhy._protocols.protocol import Protocol as Protocol
    from tellwhy._protocols.protocol import References as References
    from tellwhy._protocols.protocol import Route as Route
    from tellwhy._protocols.protocol import is_id as is_id
    from tellwhy._runtime.events import EVENT_NAME as EVENT_NAME
    from tellwhy._runtime.events import AccountDark as AccountDark
    from tellwhy._runtime.events import AccountRecovered as AccountRecovered
    from tellwhy._runtime.events import CapExhausted as CapExhausted
    from tellwhy._runtime.events import ConnectionDark as ConnectionDark
    from tellwhy._runtime.events import ConnectionRecovered as ConnectionRecovered
    from tellwhy._runtime.events import declared_events as declared_events
    from tellwhy._runtime.events import json_schema as json_schema
    from tellwhy._runtime.events import to_wire as to_wire
    from tellwhy._runtime.logs import LOG_RECORD_UID as LOG_RECORD_UID
    from tellwhy._runtime.logs import log_record_uid as log_record_uid
    from tellwhy._runtime.state import count_drop as count_drop
    from tellwhy._runtime.state import dropped as dropped
    from tellwhy._scrubbing import MARK as MARK
    from tellwhy._scrubbing import find_secrets as find_secrets
    from tellwhy._scrubbing import scrub_attributes as scrub_attributes
    from tellwhy._scrubbing import scrub_emails as scrub_emails
    from tellwhy._scrubbing import scrub_value as scrub_value
    from tellwhy._scrubbing import scrubbed_excerpt as scrubbed_excerpt
    from tellwhy._scrubbing.prompts import is_content_attribute as is_content_attribute
    from tellwhy._text import one_line as one_line
    from tellwhy._text import printable as printable

    attributes = _attributes

_NAMES_IN = {
    "_asgi.record": ["ConnectionFailure", "Payload", "RequestRecord", "UpstreamCall"],
    "_asgi.upstream": ["KEEP_ALIVE_S"],
    "_attributes": [
        "CANCELLED",
        "ERROR_CODE",
        "ERROR_KIND",
        "ERROR_TYPE",
        "REQUEST_ID",
        "record_failure",
    ],
    "_context": ["RequestContext", "current_request"],
    "_diagnosis.envelope": ["failure_from_reader"],
    "_diagnosis.exceptions": ["diagnose_transport"],
    "_diagnosis.headers": ["upstream_request_id"],
    "_diagnosis.response": ["ResponseReader", "parse_json"],
    "_errors.describe": ["transport_code"],
    "_errors.failure": [
        "DEFAULT_WAIT_S",
        "MAX_RETRY_WAIT_S",
        "render_sentence",
        "wait_in_words",
        "wait_seconds",
    ],
    "_errors.reasons": [
        "Fault",
        "GatewayReason",
        "REASONS",
        "summarise",
        "what_to_check",
        "whose_fault",
    ],
    "_errors.verdict": [
        "Key",
        "Plan",
        "dollars",
        "entry_for",
        "failure_for",
        "lacks_route",
        "refusal",
    ],
    "_protocols": ["PROTOCOLS", "find_route"],
    "_protocols.protocol": ["Completion", "Protocol", "References", "Route", "is_id"],
    "_runtime.events": [
        "AccountDark",
        "AccountRecovered",
        "CapExhausted",
        "ConnectionDark",
        "ConnectionRecovered",
        "EVENT_NAME",
        "declared_events",
        "json_schema",
        "to_wire",
    ],
    "_runtime.logs": ["LOG_RECORD_UID", "log_record_uid"],
    "_runtime.state": ["count_drop", "dropped"],
    "_scrubbing": [
        "MARK",
        "find_secrets",
        "scrub_attributes",
        "scrub_emails",
        "scrub_value",
        "scrubbed_excerpt",
    ],
    "_scrubbing.prompts": ["is_content_attribute"],
    "_text": ["one_line", "printable"],
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "attributes":
            return import_module("tellwhy._attributes")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"tellwhy.{_MODULE_OF[name]}"), name)
        return value
