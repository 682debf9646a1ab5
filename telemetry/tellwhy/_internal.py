"""What our own services need beyond the front door. Nothing here is stable for anyone else.

Names load on first use, as those of the front door do.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tellwhy import _attributes
    from tellwhy._diagnosis.envelope import failure_from_reader as failure_from_reader
    from tellwhy._diagnosis.exceptions import diagnose_text as diagnose_text
    from tellwhy._diagnosis.exceptions import diagnose_transport as diagnose_transport
    from tellwhy._diagnosis.request import SentRequest as SentRequest
    from tellwhy._diagnosis.response import ResponseReader as ResponseReader
    from tellwhy._errors.codes import Verdict as Verdict
    from tellwhy._errors.reasons import REASONS as REASONS
    from tellwhy._errors.reasons import GatewayReason as GatewayReason
    from tellwhy._protocols import PROTOCOLS as PROTOCOLS
    from tellwhy._protocols.protocol import Completion as Completion
    from tellwhy._protocols.protocol import Protocol as Protocol
    from tellwhy._protocols.protocol import Route as Route
    from tellwhy._protocols.protocol import is_id as is_id
    from tellwhy._protocols.state import References as References
    from tellwhy._record import Call as Call
    from tellwhy._record import RequestRecord as RequestRecord
    from tellwhy._runtime.events import CapExhausted as CapExhausted
    from tellwhy._runtime.logs import log_record_uid as log_record_uid
    from tellwhy._runtime.state import DROPS as DROPS
    from tellwhy._scrubbing import MARK as MARK
    from tellwhy._scrubbing import find_secrets as find_secrets
    from tellwhy._scrubbing import scrub_attributes as scrub_attributes
    from tellwhy._scrubbing import scrub_emails as scrub_emails
    from tellwhy._scrubbing import scrub_value as scrub_value
    from tellwhy._scrubbing import scrubbed_excerpt as scrubbed_excerpt
    from tellwhy._text import one_line as one_line
    from tellwhy._text import printable as printable
    from tellwhy._verdict.judge import Evidence as Evidence
    from tellwhy._verdict.judge import judge as judge
    from tellwhy._verdict.wording import Plan as Plan
    from tellwhy._verdict.wording import failure_from_evidence as failure_from_evidence
    from tellwhy._work.work import Work as Work

    attributes = _attributes


_NAMES_IN = {
    "_diagnosis.envelope": ["failure_from_reader"],
    "_diagnosis.exceptions": ["diagnose_text", "diagnose_transport"],
    "_diagnosis.request": ["SentRequest"],
    "_diagnosis.response": ["ResponseReader"],
    "_errors.codes": ["Verdict"],
    "_errors.reasons": ["REASONS", "GatewayReason"],
    "_protocols": ["PROTOCOLS"],
    "_protocols.protocol": ["Completion", "Protocol", "Route", "is_id"],
    "_protocols.state": ["References"],
    "_record": ["Call", "RequestRecord"],
    "_runtime.events": ["CapExhausted"],
    "_runtime.logs": ["log_record_uid"],
    "_runtime.state": ["DROPS"],
    "_scrubbing": [
        "MARK",
        "find_secrets",
        "scrub_attributes",
        "scrub_emails",
        "scrub_value",
        "scrubbed_excerpt",
    ],
    "_text": ["one_line", "printable"],
    "_verdict.judge": ["Evidence", "judge"],
    "_verdict.wording": ["Plan", "failure_from_evidence"],
    "_work.work": ["Work"],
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
