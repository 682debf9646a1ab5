"""What a caller asks for, and the little of its body that routing needs."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tellwhy import Failure, Reason
from tellwhy._internal import References, Route, refusal

_MAX_MODEL_LENGTH = 512
_NOT_A_NUMBER = re.compile(rb"(?:NaN|Infinity)(?=\s{0,80}+[,\]}])")
# Each replacement costs 200 bytes, and a body has room for millions.
_MAX_NON_NUMBERS = 100_000

RawHeaders = Sequence[tuple[bytes, bytes]]


class ClientRequest(NamedTuple):
    """What a caller asks for. `path` follows `/v1/`, and `body` goes upstream as it is here."""

    route: Route
    path: str
    query: bytes = b""
    headers: RawHeaders = ()
    body: bytes | None = None
    model: str | None = None
    stream: bool = False
    references: References = References()


class _Fields(msgspec.Struct):
    # Raw, so that nothing is built from a huge value in the wrong place.
    model: msgspec.Raw = msgspec.Raw()
    stream: msgspec.Raw = msgspec.Raw()


_decode_fields = msgspec.json.Decoder(_Fields).decode
_TRUE = msgspec.Raw(b"true")


def parse_request(request: ClientRequest, body: bytes) -> ClientRequest:
    """Read only what routing needs."""
    body = readable = body.removeprefix(BOM_UTF8)
    try:
        try:
            fields = _decode_fields(body)
        except msgspec.DecodeError:
            fields = _decode_fields(readable := _as_strict_json(body))
    except RecursionError:
        raise unparseable("it is nested too deeply") from None
    except msgspec.ValidationError:
        raise unparseable("it is not a JSON object") from None
    except ValueError:
        raise unparseable("it is not valid JSON" if body else "it is empty") from None
    try:
        model = msgspec.json.decode(fields.model, type=str)
    except ValueError:
        model = ""
    if len(model) > _MAX_MODEL_LENGTH or not model.strip():
        raise refusal(Reason.INVALID_PARAMETER, "the body names no model", parameter="model")
    try:
        references = request.route.protocol.references(readable)
    except (ValueError, RecursionError) as error:
        named = re.search(r"`(?:\$\.)?([a-z_]{1,40})[^`]*`(?: holds.*)?$", str(error))
        detail = "the body names something stored in a form that cannot be checked"
        raise refusal(Reason.INVALID_PARAMETER, detail, parameter=named and named[1]) from None
    return request._replace(
        body=body, model=model, stream=fields.stream == _TRUE, references=references
    )


def _as_strict_json(body: bytes) -> bytes:
    """A copy for us to read. Lenient writers send NaN, and half an emoji where they cut a text."""
    # Both replacements are outside ASCII, so no name that we look for can appear or vanish.
    whole = body.replace(b"\\ud", b"\\uf").replace(b"\\uD", b"\\uf")
    if 0 < whole.count(b"NaN") + whole.count(b"Infinity") <= _MAX_NON_NUMBERS:
        return _NOT_A_NUMBER.sub(b"0", whole)
    return whole


def unparseable(problem: str) -> Failure:
    return refusal(Reason.UNPARSEABLE, f"the body was not read: {problem}", problem=problem)
