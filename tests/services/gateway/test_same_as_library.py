"""A service that is built on the library answers a failure exactly as our gateway does."""

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import tellwhy
from tellwhy.testing import Reply
from tests.support.gateway import CHAT

ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
CAP_EVENT = f"event: error\ndata: {Reply.capped_key().body}\n\n"


def failures(route):
    begun = Reply.streamed_completion(route=route).body[:-2]
    plain = [Reply.capped_key(), Reply.dead_key(), Reply.throttled(7), Reply.overloaded()]
    plain += [Reply.context_too_long(), Reply(404), Reply(200, ""), Reply(200, "<html>Hi</html>")]
    streams = [Reply.stream(CAP_EVENT), Reply.stream(*begun, CAP_EVENT), Reply.stream(*begun)]
    return [(reply, False) for reply in plain] + [(reply, True) for reply in streams]


def service(upstream, catalogue, own_key):
    async def relay(request):
        tellwhy.set_account("a", own_key=own_key, limit_usd=30 if own_key else None)
        sent = await request.body()
        async with httpx2.AsyncClient(trust_env=False) as http:
            url = upstream.url + request.url.path.removeprefix("/v1")
            answer = await http.post(url, content=sent)
        if (await request.json())["stream"]:
            events = tellwhy.guard_stream([answer.content], request=sent)
            return StreamingResponse(events, media_type="text/event-stream")
        if failure := tellwhy.failure_from_upstream(
            answer.status_code, answer.content, answer.headers, request=sent
        ):
            raise failure
        return Response(answer.content)

    app = Starlette(routes=[Route("/v1/{rest:path}", relay, methods=["POST"])])
    return TestClient(tellwhy.Middleware(app, catalogue=catalogue))


def as_read(response):
    headers = [response.headers.get(name) for name in ("x-should-retry", "retry-after")]
    text = response.text.replace(response.headers["x-request-id"], "ID")
    return response.status_code, headers, text


@pytest.mark.parametrize("own_key", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_the_library_and_the_gateway_say_the_same(gateway, upstream, route, own_key):
    own = {"upstream_key": "fake-own-upstream-key-0002", "limit_usd": 30} if own_key else {}
    _, key = gateway.add_account(**own)
    theirs = service(upstream, gateway.settings.wording(), own_key)

    for reply, stream in failures(route):
        upstream.script(reply)
        # Past any cooldown, which only the gateway has.
        gateway.clock.advance(4000)
        asked = CHAT | {"stream": stream}
        ours = as_read(gateway.ask("POST", route, key, json=asked))

        assert '"request_id":"ID"' in ours[2]
        assert as_read(theirs.post(route, json=asked)) == ours
