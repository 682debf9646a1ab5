"""What a caller asks for, and the little of its body that routing needs."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tellwhy import Failure, Reason
from tellwhy._internal import References, Route
from tellwhy_services.gateway.refusal import refusal

_MAX_MODEL_LENGTH = 512
_FIELD_OF_ERROR = re.compile(r"`\$\.([a-z_]{1,40})[^`]*`$")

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


def parse_request(request: ClientRequest, body: bytes, is_forwarded: bool) -> ClientRequest:
    body = body.removeprefix(BOM_UTF8)
    try:
        model, stream, references = request.route.protocol.read_request(request.route, body)
    except RecursionError:
        raise unparseable("it is nested too deeply") from None
    except OverflowError as limit:
        raise refusal(Reason.TOO_LARGE, f"the body has over {limit}", limit=str(limit)) from None
    except msgspec.ValidationError as error:
        if not (field := _FIELD_OF_ERROR.search(str(error))):
            raise unparseable("it is not a JSON object") from None
        detail = "the body may name stored state in a form that cannot be checked"
        raise refusal(Reason.INVALID_PARAMETER, detail, parameter=field[1]) from None
    except ValueError:
        raise unparseable("it is not valid JSON" if body else "it is empty") from None
    if is_forwarded:
        # Its gateway may have a default model, or read one from the query, as LiteLLM does.
        model = model or None
    if model is not None and (len(model) > _MAX_MODEL_LENGTH or not model.strip()):
        raise refusal(Reason.INVALID_PARAMETER, "the body names no model", parameter="model")
    return request._replace(body=body, model=model, stream=stream, references=references)


def unparseable(problem: str) -> Failure:
    return refusal(Reason.UNPARSEABLE, f"the body was not read: {problem}", problem=problem)
