"""Whatever a stock client can do straight against an upstream, it can do through us."""

import gzip
import json
import random
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest

from tellwhy.testing import Reply
from tellwhy_services.gateway.body import MAX_REQUEST_BYTES
from tests.support.gateway import CHAT

ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
NOT_FOR_THE_UPSTREAM = {"connection", "x-api-key", "traceparent"}
TEXTS = [
    "Hi there.",
    "héllo 🍕 世界",
    "half \ud83c",
    'a "b" \\ \n\ndata: [DONE]',
    "x" * 300_000,
    "\u2028 \0",
]


def odd_json(chance, text, *, in_event=False):
    document = json.loads(text)
    document |= chance.choice(
        [{}, {"x": float("nan")}, {"x": -float("inf")}, {"x": 10**30}, {"error": None}]
    )
    written = json.dumps(
        document,
        ensure_ascii="\\ud83c" in text or chance.random() < 0.5,
        indent=chance.choice([None, None, 1]),
        sort_keys=chance.random() < 0.3,
    )
    return written.replace("\n", "\ndata: ") if in_event else written


def odd_stream(chance, route, text):
    line_end, space = chance.choice(["\n", "\n", "\r\n", "\r"]), chance.choice([" ", " ", ""])
    has_ids, lines = chance.random() < 0.3, []
    for number, event in enumerate(Reply.streamed_completion(text, route=route).body):
        name, _, data = event.strip().partition("data: ")
        data = data if data == "[DONE]" else odd_json(chance, data, in_event=True)
        fillers = [""] if has_ids else ["", "", ": note\n\n", "\n"]
        if route == "/v1/messages":
            fillers += [
                "event: ping\ndata: still here\n\n",
                'event: ping\ndata: {"type":"ping"}\n\n',
            ]
        before = chance.choice(fillers) + chance.choice(["", "", ": note\n", "retry: 5\n"])
        lines.append(before + f"id: {number}\n" * has_ids + f"{name}data:{space}{data}\n\n")
    if route != "/v1/chat/completions" and chance.random() < 0.3:
        lines.append("data: [DONE]\n\n")
    return "".join(lines).replace("\n", line_end).encode()


def odd_reply(chance, route, stream):
    text = chance.choice(TEXTS)
    if stream:
        body = odd_stream(chance, route, text)
    else:
        body = odd_json(chance, Reply.completion(text, route=route).body).encode()
        body = chance.choice([b"", b"", b"\n\n   \n", b"\xef\xbb\xbf"]) + body
    labels = ["application/json", "text/event-stream", "text/event-stream; charset=UTF-8"]
    headers = {"content-type": chance.choice([*labels, "text/plain", "Application/JSON; v=1"])}
    if chance.random() < 0.3:
        headers["content-encoding"], pack = chance.choice(
            [("gzip", gzip.compress), ("deflate", zlib.compress)]
        )
        body = pack(body)
    headers |= chance.choice([{}, {}, {"x-big": "a" * 40_000}, {f"x-{n}": "é" for n in range(300)}])
    if chance.random() < 0.3:
        return Reply(chance.choice([200, 201]), body, headers)
    cuts = sorted(chance.randrange(len(body)) for _ in range(chance.randrange(5)))
    pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    return Reply(
        200, [one for piece in pieces for one in (piece, chance.choice([0, 0.002, 0.02]))], headers
    )


def read(clients, route, stream):
    gpt, claude = clients
    try:
        if route == "/v1/messages":
            answer = claude.messages.create(**CHAT, max_tokens=9, stream=stream)
        elif route == "/v1/responses":
            answer = gpt.responses.create(model="m", input="Hi.", store=False, stream=stream)
        else:
            answer = gpt.chat.completions.create(**CHAT, stream=stream)
        parts = list(answer) if stream else [answer]
    except (openai.APIError, anthropic.APIError, ValueError) as error:
        return error
    return [repr(part) for part in parts if getattr(part, "type", "") != "keepalive"]


def clients_of(url, key):
    options = {"api_key": key, "max_retries": 0, "http_client": httpx2.Client(trust_env=False)}
    return openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(
        base_url=url, **options
    )


@pytest.mark.parametrize("route", ROUTES)
def test_an_odd_answer_reads_the_same_through_us(start, upstream, route):
    gateway = start(keep_alive_s=15)
    hurried = start(keep_alive_s=0.01)
    direct = clients_of(upstream.url.removesuffix("/v1"), "any")
    through = [clients_of(one.url, one.key) for one in (gateway, hurried)]
    workable = 0

    for seed in range(40):
        chance = random.Random(f"{route} {seed}")
        stream = chance.random() < 0.6
        upstream.script(odd_reply(chance, route, stream))
        if isinstance(expected := read(direct, route, stream), list):
            workable += 1
            assert read(through[seed % 2], route, stream) == expected, seed

    assert workable >= 35
    assert gateway.troubles() == []


def test_an_odd_request_arrives_as_it_was_written(gateway, upstream):
    for seed in range(40):
        chance = random.Random(seed)
        route, text = chance.choice(ROUTES), chance.choice(TEXTS)
        asked = {"model": "m", "input": [{"role": "user", "content": text}], "stream": None}
        sent = body = (chance.choice(["", " \r\n"]) + odd_json(chance, json.dumps(asked))).encode()
        headers = {"content-type": chance.choice(["application/json", "text/plain", ""])}
        if chance.random() < 0.4:
            headers["content-encoding"], pack = chance.choice(
                [("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)]
            )
            sent = pack(body)
        content = iter([sent[:7], sent[7:]]) if chance.random() < 0.4 else sent

        assert gateway.ask("POST", route, None, headers, content=content).status_code == 200, seed
        assert upstream.requests[-1].body == body


def test_what_the_sdks_types_allow_works_as_it_does_directly(gateway, upstream):
    warmed = {"id": "resp_1", "status": "completed", "output": [], "usage": {"output_tokens": 0}}
    warmed_event = json.dumps({"type": "response.completed", "response": warmed})
    unanswered = {"id": "msg_1", "content": [], "stop_reason": "max_tokens", "usage": {}}
    prewarm = {"model": "m", "input": "Hi.", "prompt_cache_options": {"prewarm": True}}
    used_tool = {"type": "tool_use", "id": "t", "name": "drive", "input": {"file_id": "mine"}}
    history = [{"role": "assistant", "content": [used_tool]}]
    cases = [
        (Reply.json(200, warmed), lambda gpt, _: gpt.responses.create(**prewarm)),
        (
            Reply.stream(f"data: {warmed_event}\n\n"),
            lambda gpt, _: list(gpt.responses.create(**prewarm, stream=True)),
        ),
        (
            Reply.completion(route="/v1/responses/input_tokens"),
            lambda gpt, _: gpt.responses.input_tokens.count(input="Hi."),
        ),
        (Reply.json(200, unanswered), lambda _, ask: ask.messages.create(**CHAT, max_tokens=0)),
        (
            Reply.completion(route="/v1/messages"),
            lambda _, ask: ask.messages.create(model="m", messages=history, max_tokens=9),
        ),
    ]
    direct = clients_of(upstream.url.removesuffix("/v1"), "any")

    for reply, use in cases:
        upstream.script(reply)
        assert use(*clients_of(gateway.url, gateway.key)) == use(*direct)
        through, straight = upstream.requests[-2:]
        assert (through.path, through.body) == (straight.path, straight.body)
        assert straight.headers.keys() - through.headers.keys() <= NOT_FOR_THE_UPSTREAM

    assert gateway.troubles() == []
    upstream.script(Reply.json(200, warmed))
    assert gateway.ask("POST", "/v1/responses", json={"model": "m"}).status_code == 503


@pytest.mark.parametrize("route", ROUTES)
def test_a_session_always_travels_and_a_workspace_only_on_an_own_key(gateway, upstream, route):
    session = ["user-agent", "session-id", "thread-id", "originator", "x-claude-code-session-id"]
    own = ["idempotency-key", "anthropic-workspace-id" if "messages" in route else "openai-project"]
    sent = {name: f"{name}/1" for name in (*session, *own, "x-forwarded-for", "cookie")}

    for key in (gateway.key, gateway.add_account(upstream_key="fake-own-upstream-key-0002")[1]):
        assert gateway.ask("POST", route, key, sent, json=CHAT).is_success

    arrived = [[n for n in sent if one.headers.get(n) == sent[n]] for one in upstream.requests]
    assert arrived == [session, session + own]


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_that_nobody_asked_for_is_a_failure(gateway, upstream, route):
    events = Reply.streamed_completion(route=route).body

    for body in (events, "".join(events)):
        upstream.script(Reply(200, body, {"content-type": "text/plain"}))
        assert gateway.ask("POST", route, json=CHAT).status_code == 503
        assert gateway.ask("POST", route, json=CHAT | {"stream": True}).text == "".join(events)


@pytest.mark.parametrize(("status", "method"), [(303, "GET"), (307, "POST"), (308, "POST")])
def test_a_redirect_within_the_upstream_is_followed(gateway, upstream, status, method):
    upstream.script(Reply(status, "", {"location": "/later?id=a%2Fb%3A"}), Reply.completion("Hi."))

    assert gateway.sdk().chat.completions.create(**CHAT).choices[0].message.content == "Hi."
    first, second = upstream.requests
    assert (second.method, second.path, second.key) == (method, "/later?id=a%2Fb%3A", first.key)
    assert second.body == (first.body if method == "POST" else b"")


def test_no_redirect_leads_to_another_server_or_round_for_ever(gateway, upstream, spare):
    host = spare.url.removeprefix("http:")
    for location, calls in [(spare.url, 1), (host, 1), ("http://[", 1), ("/again", 6)]:
        upstream.requests.clear()
        upstream.script(Reply(307, "", {"location": location}))
        response = gateway.chat(gateway.key)
        assert (response.status_code, len(upstream.requests)) == (503, calls)
        assert f"a redirect to {location} " in gateway.story(response)[0].detail
    assert spare.requests == []


def test_a_request_is_not_sent_again_once_its_answer_is_to_be_fetched(gateway, upstream):
    upstream.script(Reply(200, [0.3, Reply.completion().body]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(gateway.chat, [gateway.key] * 4))
    upstream.script(Reply(303, "", {"location": "/later"}), Reply(None, ending="cut"))

    assert gateway.chat(gateway.key).status_code == 503
    assert [one.method for one in upstream.requests].count("POST") == 5


def test_the_size_limit_counts_after_unpacking(gateway, upstream):
    packed = gzip.compress(json.dumps(CHAT).encode() + b" " * MAX_REQUEST_BYTES, 1)
    for body, encoding, says in [
        (packed, "gzip", "the limit is 32 MiB"),
        (packed[:40], "gzip", "not one whole compressed stream"),
        (b"{}", "gzip", "not compressed as"),
        (b"{}", "br", "none of gzip, deflate and zstd"),
    ]:
        headers = {"content-encoding": encoding}
        assert says in gateway.ask("POST", ROUTES[0], None, headers, content=body).text
    assert upstream.requests == []


def test_upstream_sockets_are_kept_alive(gateway):
    gateway.chat(gateway.key)

    pool = gateway.gateway._proxy.sessions.pooled.connector._conns
    (((protocol, _),),) = pool.values()
    used = protocol.transport.get_extra_info("socket")
    assert used.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert used.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60
