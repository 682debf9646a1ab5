"""A whole small gateway of your own, which fails in the same words as ours.

PROVIDER_URL=http://127.0.0.1:8080/v1 uvicorn small_gateway:app --port 8000
"""

import os
from collections.abc import AsyncIterator

import httpx2
from fastapi import FastAPI, Header, Request, Response
from fastapi.responses import StreamingResponse

import tellwhy

# In your service these come from your database. Each customer has a capped key at the provider.
CUSTOMERS = {"ann-example-key": ("customer-17", os.environ.get("ANNS_PROVIDER_KEY", "none"))}

tellwhy.configure(service_name="small-gateway")
catalogue = tellwhy.Catalogue(name="Acme", support_url="https://acme.example/support")
provider = httpx2.AsyncClient(base_url=os.environ["PROVIDER_URL"], timeout=600)

app = tellwhy.instrument(FastAPI(), catalogue=catalogue)


@app.post("/v1/chat/completions")
async def chat(request: Request, authorization: str = Header("")) -> Response:
    if not (customer := CUSTOMERS.get(authorization.removeprefix("Bearer "))):
        raise tellwhy.Failure("key_invalid")
    account_id, provider_key = customer
    tellwhy.set_account(account_id, own_key=True, limit_usd=30)

    sent = await request.body()
    headers = {"authorization": f"Bearer {provider_key}", "content-type": "application/json"}
    call = provider.build_request("POST", "/chat/completions", content=sent, headers=headers)
    # If the provider cannot be reached, this raises, and the middleware diagnoses that.
    answer = await provider.send(call, stream=True)

    if answer.is_success and "event-stream" in answer.headers.get("content-type", ""):
        events = tellwhy.guard_stream(chunks_of(answer), request=sent)
        return StreamingResponse(events, media_type="text/event-stream")
    body = await answer.aread()
    failure = tellwhy.failure_from_upstream(answer.status_code, body, answer.headers, request=sent)
    if failure:
        raise failure
    return Response(body, media_type="application/json")


async def chunks_of(answer: httpx2.Response) -> AsyncIterator[bytes]:
    try:
        async for chunk in answer.aiter_bytes():
            yield chunk
    finally:
        await answer.aclose()
