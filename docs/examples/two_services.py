"""Two FastAPI services with one request id and one trace.

uvicorn two_services:shop --port 8000 & uvicorn two_services:stock --port 8001
"""

import os

import httpx2
from fastapi import FastAPI

import tellwhy

STOCK_URL = os.environ.get("STOCK_URL", "http://127.0.0.1:8001")

tellwhy.configure("shop", forward_request_id_to=["127.0.0.1"])

shop = tellwhy.instrument(FastAPI())
stock = tellwhy.instrument(FastAPI(), trust_request_id=True)


class Ordered(tellwhy.Event, name="ordered"):
    count: int


@stock.get("/reserve")
def reserve(count: int) -> dict[str, int]:
    if count > 3:
        raise tellwhy.Failure("bad_request", "Only 3 are left.", "Order fewer.")
    return {"reserved": count}


@shop.get("/order")
async def order(count: int) -> dict[str, int]:
    async with httpx2.AsyncClient() as client:
        answer = await client.get(f"{STOCK_URL}/reserve", params={"count": count})
    if answer.is_error:
        raise tellwhy.failure_from_response(answer.status_code, answer.content, answer.headers)
    tellwhy.emit(Ordered(count=count))
    return answer.json()
