"""Receives events, checks their signatures, and skips repeats.

pip install fastapi standardwebhooks && uvicorn webhook_consumer:app --port 8002
"""

import os

from fastapi import FastAPI, Request, Response
from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(os.environ["TELLWHY_WEBHOOK_SECRET"])
seen: set[str] = set()
app = FastAPI()


@app.post("/hooks/tellwhy")
async def receive(request: Request) -> Response:
    try:
        event = webhook.verify(await request.body(), dict(request.headers))
    except WebhookVerificationError:
        return Response(status_code=401)
    if event["id"] not in seen:
        seen.add(event["id"])
        print(event["event"], event["account_id"], event["properties"], flush=True)
    return Response(status_code=204)
