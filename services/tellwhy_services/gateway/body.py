"""A caller's body: read within limits, and parsed only as far as routing needs."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tellwhy import Cause
from tellwhy_services.gateway.refusal import Refusal, bad_request, refusal

MAX_BODY_BYTES = 32 << 20
_LONGEST_MODEL = 512
_TRUE = msgspec.Raw(b"true")


class _Fields(msgspec.Struct):
    # Raw, so that nothing is built from a huge value in the wrong place.
    model: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    stream: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class Order(NamedTuple):
    """What a caller asks for. `body` goes upstream as it came."""

    body: bytes | None = None
    model: str | None = None
    stream: bool = False


_decode_fields = msgspec.json.Decoder(_Fields).decode
_decode_text = msgspec.json.Decoder(str).decode


async def read_body(
    receive: Receive, headers: Mapping[bytes, bytes], timeout_s: float, hold: Callable[[int], None]
) -> bytes:
    """`hold` is told the size of each piece before it is kept, and may refuse it."""
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    pieces: list[bytes] = []
    size, more = 0, True
    try:
        async with asyncio.timeout(timeout_s):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                piece, more = message.get("body", b""), message.get("more_body", False)
                if (size := size + len(piece)) > MAX_BODY_BYTES:
                    raise _too_large()
                hold(len(piece))
                pieces.append(piece)
    except TimeoutError:
        problem = f"it did not arrive within {timeout_s:g} seconds"
        raise refusal(
            "unparseable",
            f"the body stopped after {size} bytes",
            reason="slow_client",
            cause=Cause.REQUEST,
            facts={"problem": problem},
        ) from None
    return b"".join(pieces)


def parse_order(body: bytes) -> Order:
    body = body.removeprefix(BOM_UTF8)
    try:
        fields = _decode_fields(body)
    except RecursionError:
        raise _unparseable("it is nested too deeply") from None
    except msgspec.ValidationError:
        raise _unparseable("it is not a JSON object") from None
    except ValueError:
        raise _unparseable("it is not valid JSON" if body else "it is empty") from None
    try:
        model = _decode_text(fields.model)
    except ValueError:
        model = ""
    if not model.strip() or len(model) > _LONGEST_MODEL:
        raise bad_request("invalid_parameter", "the body names no model", parameter="model")
    return Order(body, model, fields.stream == _TRUE)


def _unparseable(problem: str) -> Refusal:
    return bad_request("unparseable", f"the body was not read: {problem}", problem=problem)


def _too_large() -> Refusal:
    limit = f"{MAX_BODY_BYTES >> 20} MiB"
    return bad_request("too_large", f"the body is over {limit}", limit=limit)
