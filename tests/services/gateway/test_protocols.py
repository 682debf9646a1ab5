"""The stock SDKs on every protocol, and what travels between them and an upstream."""

import json

import anthropic
import openai
import pytest

from tellwhy.testing import Reply
from tests.support.gateway import CHAT, SHARED_KEY, connection

OWN_KEY = "fake-own-upstream-key-0002"
PROMPT = "My landlord is called Zebedee Quux, and he owes me."
ASKED = {"model": "test-model", "messages": [{"role": "user", "content": PROMPT}]}


def chat(gateway, key, stream):
    answer = gateway.sdk(key).chat.completions.create(**ASKED, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content for chunk in answer)
    return answer.choices[0].message.content


def completions(gateway, key, stream):
    answer = gateway.sdk(key).completions.create(model="test-model", prompt=PROMPT, stream=stream)
    return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))


def responses(gateway, key, stream):
    asked = {"model": "test-model", "input": PROMPT, "instructions": PROMPT}
    if stream:
        with gateway.sdk(key).responses.stream(**asked) as events:
            return events.get_final_response().output_text
    return gateway.sdk(key).responses.create(**asked).output_text


def messages(gateway, key, stream):
    asked = ASKED | {"max_tokens": 9, "system": PROMPT}
    if stream:
        with gateway.anthropic(key).messages.stream(**asked) as events:
            return events.get_final_text()
    return gateway.anthropic(key).messages.create(**asked).content[0].text


CLIENTS = {
    "/v1/chat/completions": chat,
    "/v1/completions": completions,
    "/v1/responses": responses,
    "/v1/messages": messages,
}
ERRORS = {
    "/v1/responses": 'event: response.failed\ndata: {"type": "response.failed", "response": '
    '{"status": "failed", "error": {"code": "server_error", "message": "Engine seven"}}}\n\n',
    "/v1/messages": 'event: error\ndata: {"type": "error", "error": '
    '{"type": "api_error", "message": "Engine seven"}}\n\n',
}
CHAT_ERROR = 'data: {"error": {"message": "Engine seven", "code": 502}}\n\n'


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("route", CLIENTS)
def test_each_failure_raises_our_sentence(gateway, upstream, route, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "false")
    ask = CLIENTS[route]
    _, key = gateway.add_account(upstream_key=OWN_KEY, limit_usd=30)
    begun = Reply.streamed_completion(route=route).body[:-2]
    error = ERRORS.get(route, CHAT_ERROR)
    cap_event = f"event: error\ndata: {Reply.capped_key().body}\n\n"
    too_long = Reply.error(400, f"The maximum context length is 8 tokens. You sent: {PROMPT}")

    assert [ask(gateway, key, stream) for stream in (False, True)] == ["Hello there."] * 2
    for reply, stream, status, words in [
        (Reply.capped_key(), False, 402, "your $30 Acme allowance"),
        (Reply.stream(": wait\n\n", cap_event), True, 402, "your $30 Acme allowance"),
        (too_long, True, 400, "prompt is too long"),
        (Reply.stream(*begun, error), True, 200, "temporarily unavailable"),
        (Reply.stream(*begun, 0.05, ending="cut"), True, 200, "temporarily unavailable"),
        (Reply.stream(*begun), True, 200, "temporarily unavailable"),
    ]:
        upstream.script(reply)
        calls = len(upstream.requests)
        with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
            ask(gateway, key, stream)
        record = max(gateway.rows("requests"), key=lambda row: row.time)
        assert (record.status, record.route, len(upstream.requests)) == (status, route, calls + 1)
        assert words in record.sentence
        assert record.sentence in str(raised.value)
        assert "seven" not in str(raised.value.body)

    assert len(gateway.rows("events", event="pro_inference_cap_exhausted")) == 2
    first = gateway.rows("requests", code=None, stream=False)[0]
    (span,) = (one for one in gateway.spans(first.id) if one.kind == "client")
    assert (first.input_tokens, span.attributes["gen_ai.usage.output_tokens"]) == (5, 3)
    stored = [gateway.rows(table) for table in ("requests", "spans", "logs", "connection_health")]
    assert "Zebedee" not in str(stored)


def test_an_error_has_the_fields_that_its_protocols_clients_read(gateway, upstream):
    named = {"error": {"message": "Unsupported parameter: 'max_tokens'.", "param": "max_tokens"}}
    upstream.script(Reply.json(400, named))

    on_chat, on_messages = (
        gateway.ask("POST", path, json=CHAT | {"max_tokens": 1}).json()
        for path in ("/v1/chat/completions", "/v1/messages")
    )
    from_ai_sdk = gateway.chat("no", {"user-agent": "ai/6.0 ai-sdk/provider-utils/4.0"}).json()

    assert (on_chat["error"]["type"], on_chat["error"]["param"]) == (
        "invalid_request_error",
        "max_tokens",
    )
    assert (on_messages["type"], on_messages["error"]["type"]) == ("error", "invalid_request_error")
    folded = ["(req " in one["error"]["message"] for one in (on_chat, on_messages, from_ai_sdk)]
    assert folded == [False, True, True]


@pytest.mark.parametrize("quotes", [True, False])
def test_only_a_wrong_request_is_quoted_and_only_if_the_operator_says_so(start, upstream, quotes):
    gateway = start(gateway=f"quote_request_errors = {json.dumps(quotes)}")
    said = (
        "Unsupported parameter. Use max_completion_tokens instead. See https://provider.example/x"
    )
    upstream.script(Reply.error(400, said), Reply.error(500, "Use max_completion_tokens instead."))

    wrong, broken = (gateway.chat(gateway.key).text for _ in range(2))

    assert ("Use max_completion_tokens instead" in wrong) is quotes
    assert "provider.example" not in wrong and "max_completion_tokens" not in broken


def test_a_reworded_context_sentence_keeps_the_words_that_clients_match(start, upstream):
    gateway = start(rest='[catalogue.context_too_long]\nmessage = "Zu lang."')
    upstream.script(Reply.context_too_long())

    assert (
        gateway.chat(gateway.key).json()["error"]["message"] == "Zu lang. The prompt is too long."
    )


@pytest.mark.filterwarnings("ignore:deprecated")
def test_keep_alives_are_those_that_each_protocols_clients_skip(start, upstream):
    gateway = start(keep_alive_s=0.03)
    seen = {"/v1/responses": '"type":"keepalive"', "/v1/messages": "event: ping"}
    for route, ask in CLIENTS.items():
        first, *rest = (f"id: 1\n{one}" for one in Reply.streamed_completion(route=route).body)
        upstream.script(Reply.stream(0.08, first, 0.1, *rest))

        assert ask(gateway, gateway.key, True) == "Hello there."
        raw = gateway.ask("POST", route, json=CHAT | {"stream": True}).text
        assert seen.get(route, ": keep-alive\n") in raw.partition(first)[2]


def test_the_query_and_the_protocols_headers_go_up_and_the_operators_do_not_come_down(
    start, upstream, monkeypatch
):
    monkeypatch.setenv("TENANT", "fake-tenant-secret-0004")
    extra = 'auth = "x-api-key"\nheaders = {x-title = "Acme"}\nheaders_env = {x-token = "TENANT"}'
    gateway = start(connection("main", f"{upstream.url}?api-version=7", extra))
    answer = Reply.completion(route="/v1/messages")
    theirs = {"x-ratelimit-remaining": "9", "anthropic-organization-id": "o", "set-cookie": "a=b"}
    upstream.script(Reply(200, answer.body, answer.headers | theirs))
    sent = {"anthropic-version": "2026-10-21", "anthropic-beta": "a,b", "openai-organization": "o"}

    shared, own = (
        gateway.ask("POST", "/v1/messages?beta=true&api-version=0", key, sent, json=CHAT)
        for key in (gateway.key, gateway.add_account(upstream_key=OWN_KEY)[1])
    )

    got = upstream.requests[0]
    assert got.path == "/v1/messages?api-version=7&beta=true"
    wanted = {"x-api-key": SHARED_KEY, "x-title": "Acme", "x-token": "fake-tenant-secret-0004"}
    assert got.headers.items() >= (wanted | {"anthropic-beta": "a,b"}).items()
    assert got.headers.keys().isdisjoint({"authorization", "openai-organization"})
    assert [theirs.keys() & one.headers.keys() for one in (shared, own)] == [
        set(),
        {"x-ratelimit-remaining"},
    ]


def test_a_connection_gets_only_the_protocols_that_it_lists(start, upstream, spare):
    gateway = start(
        connection("main", upstream.url, 'protocols = ["chat"]')
        + connection("spare", spare.url, 'protocols = ["messages"]')
    )
    _, capped = gateway.add_account(upstream_key=OWN_KEY)

    assert gateway.ask("POST", "/v1/messages", json=CHAT).status_code == 200
    assert gateway.ask("POST", "/v1/messages", capped, json=CHAT).status_code == 400
    assert (len(upstream.requests), len(spare.requests)) == (0, 1)
    action = gateway.ask("POST", "/v1/embeddings", json=CHAT).json()["error"]["action"]
    assert action.endswith("serves POST /v1/chat/completions, POST /v1/messages, GET /v1/models.")


def test_the_list_of_models_is_what_the_caller_can_use(start, upstream, spare):
    def listing(*names, **more):
        return Reply.json(200, {"data": [{"id": name} for name in names], **more})

    gateway = start(
        connection("main", upstream.url, 'models = ["gpt-*"]')
        + connection("spare", spare.url)
        + connection("down", "http://127.0.0.1:1/v1", 'models = ["spelled-out"]')
    )
    upstream.script(listing("gpt-9", "dall-e"))
    spare.script(
        lambda one: (
            listing("org/b")
            if "after_id=a" in one.path
            else listing("gpt-9", "a", has_more=True, last_id="a")
        )
    )

    names = [model.id for model in gateway.sdk().models.list()]

    assert names == ["gpt-9", "a", "org/b", "spelled-out"]
    assert [model.id for model in gateway.anthropic().models.list()] == names
    assert gateway.sdk().models.retrieve("org/b").id == "org/b"
    assert gateway.ask("GET", "/v1/models/dall-e").is_error
    assert gateway.troubles("down") == []


def test_an_endless_list_of_models_is_not_parsed(gateway, upstream):
    upstream.script(Reply(200, b'{"data": [%b{"id": "a"}]}' % (b"{}," * 300_000)))

    assert gateway.ask("GET", "/v1/models").status_code == 503


def test_a_browser_may_call_from_a_listed_origin_and_read_errors(start):
    gateway = start(gateway='cors_origins = ["https://app.example/"]')
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }

    listed, other = (
        gateway.http.options(f"{gateway.url}/v1/messages", headers=asking | {"origin": origin})
        for origin in ("https://app.example", "https://else.example")
    )
    refused = gateway.chat("no", {"origin": "https://app.example"})

    assert (listed.status_code, listed.headers["access-control-allow-headers"]) == (
        200,
        "x-api-key",
    )
    assert "access-control-allow-origin" not in other.headers and other.json()["error"]
    assert refused.headers["access-control-allow-origin"] == "https://app.example"
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_the_context_sentence_has_the_words_of_each_client_that_matches_some(gateway, upstream):
    upstream.script(Reply.context_too_long())

    message = gateway.chat(gateway.key).json()["error"]["message"]

    assert "prompt is too long" in message
    assert "maximum context length" in message


def test_a_scripted_stream_makes_a_whole_message(gateway):
    with gateway.sdk().chat.completions.stream(**CHAT) as stream:
        message = stream.get_final_completion().choices[0].message

    assert (message.role, message.content) == ("assistant", "Hello there.")
