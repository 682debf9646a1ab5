"""The small bodies of forms and of the admin routes."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

_MAX_BYTES = 256 << 10


async def read_small_body(request: Request) -> bytes:
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > _MAX_BYTES:
                raise HTTPException(413, f"The body is over {_MAX_BYTES >> 10} KiB.")
    except ClientDisconnect:
        raise HTTPException(400, "The body did not arrive.") from None
    return body
