"""One account can never read, continue or delete what another has stored."""

import json
import time

import openai
import pytest
from sqlalchemy import text

from tellwhy.testing import Reply
from tellwhy_services.gateway import ownership
from tests.support.gateway import CHAT, connection
from tests.support.processes import eventually


def store_one(gateway, stream=False):
    sdk, asked = gateway.sdk(), {"model": "m", "input": "Hi."}
    if not stream:
        return sdk.responses.create(**asked)
    return list(sdk.responses.create(**asked, stream=True))[-1].response


def rename(gateway, table, new_name):
    with gateway.store.write() as db:
        db.execute(text(f"ALTER TABLE {table} RENAME TO {new_name}"))


def ways_to_name(response):
    item = response.output[0].id
    yield "GET", f"/v1/responses/{response.id}?include[]=x", None
    yield "GET", f"/v1/responses/{response.id}/input_items", None
    yield "POST", f"/v1/responses/{response.id}/cancel", None
    yield "DELETE", f"/v1/responses/{response.id}", None
    for path in ("", "/compact", "/input_tokens"):
        yield "POST", f"/v1/responses{path}", {"previous_response_id": response.id}
    yield "POST", "/v1/responses", {"prompt_cache_options": {"comparison_response_id": response.id}}
    yield "POST", "/v1/responses", {"input": [{"type": "item_reference", "id": item}]}
    yield "POST", "/v1/responses", {"input": [{"ESCAPED": item}]}
    yield "POST", "/v1/responses", {"input": [{"id": item}], "half": "\ud83c"}
    yield "POST", "/v1/responses", {"input": [{"type": "reasoning", "id": item, "summary": []}]}


@pytest.mark.parametrize("stream", [False, True])
def test_it_is_its_owners_on_any_replica_straight_away(start, upstream, spare, stream):
    connections = connection("main", upstream.url) + connection("spare", spare.url)
    first, second = start(connections), start(connections)
    upstream.script(Reply(500))
    first.chat(first.key)
    response = store_one(first, stream)
    first.clock.advance(60)

    for method, path, named in ways_to_name(response):
        body = named and json.dumps({"model": "m"} | named).replace("ESCAPED", r"i\u0064")
        calls = len(spare.requests)
        assert second.ask(method, path, first.key, content=body).status_code == 200, path
        stranger = second.ask(method, path, content=body)
        assert (stranger.status_code, len(spare.requests)) == (400, calls + 1), path
        assert "no stored response" in stranger.text
    assert len(upstream.requests) == 1


def test_a_stream_can_be_cancelled_on_any_replica_after_its_first_event(
    start, upstream, monkeypatch
):
    write = ownership.write_owners
    monkeypatch.setattr(ownership, "write_owners", lambda *args: (time.sleep(0.3), write(*args)))
    monkeypatch.setattr(ownership, "_MAX_WAIT_S", 30)
    first, second = start(), start()
    created = Reply.streamed_completion(route="/v1/responses").body[0]
    upstream.script(Reply.stream(created, ending="stall"), Reply.completion(route="/v1/responses"))

    with first.sdk().responses.create(model="m", stream=True, background=True) as stream:
        path = f"/v1/responses/{next(stream).response.id}/cancel"
        assert second.ask("POST", path, first.key).status_code == 200


def test_the_items_of_a_background_response_are_its_owners_once_it_is_read(gateway, upstream):
    done = json.loads(Reply.completion(route="/v1/responses").body)
    queued = done | {"status": "queued", "output": []}
    upstream.script(Reply(200, json.dumps(queued)), Reply(200, json.dumps(done)))
    item = gateway.sdk().responses.retrieve(store_one(gateway).id).output[0]
    asked = {"model": "m", "input": [{"type": "item_reference", "id": item.id}]}
    _, strangers = gateway.add_account()

    assert gateway.ask("POST", "/v1/responses", strangers, json=asked).status_code == 400
    assert gateway.ask("POST", "/v1/responses", json=asked).status_code == 200


def test_no_keep_alive_event_overtakes_a_first_event_that_waits_for_the_store(start, monkeypatch):
    write = ownership.write_owners
    monkeypatch.setattr(ownership, "write_owners", lambda *args: (time.sleep(0.3), write(*args)))

    with start(keep_alive_s=0.02).sdk().responses.stream(model="m", input="Hi.") as events:
        assert events.get_final_response().output_text


@pytest.mark.parametrize("path", ["resp_unknown", "..%2Fmodels", "x/../../files", "%00"])
def test_an_id_that_we_never_saw_goes_nowhere(gateway, upstream, path):
    assert gateway.ask("GET", f"/v1/responses/{path}").status_code == 400
    assert upstream.requests == []


def test_an_id_in_a_form_that_cannot_be_checked_is_refused(gateway, upstream):
    asked = {"model": "m", "previous_response_id": ["resp_1"]}

    error = gateway.ask("POST", "/v1/responses", json=asked).json()["error"]

    assert (error["param"], upstream.requests) == ("previous_response_id", [])


def test_an_input_of_an_odd_shape_is_the_upstreams_to_judge(gateway):
    for odd in (["a bare text", {"role": "user", "content": [1, [], "x"]}], {"role": "user"}):
        asked = {"model": "m", "input": odd}
        assert gateway.ask("POST", "/v1/responses", json=asked).status_code == 200


def naming(stored_id):
    """One request of each kind that names stored state."""
    image = {"type": "image", "source": {"type": "file", "file_id": stored_id}}
    return [
        ("/v1/responses", {"conversation": stored_id}),
        ("/v1/responses/input_tokens", {"conversation": {"id": stored_id}}),
        ("/v1/responses", {"prompt": {"id": stored_id}}),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"file_id": stored_id}]}]}),
        ("/v1/responses", {"tools": [{"type": "code_interpreter", "container": stored_id}]}),
        ("/v1/responses", {"tools": [{"type": "file_search", "vector_store_ids": [stored_id]}]}),
        ("/v1/chat/completions", {"messages": [{"content": [{"file": {"file_id": stored_id}}]}]}),
        ("/v1/messages", {"container": stored_id}),
        ("/v1/messages", {"thread": {"type": "continue", "previous_message_id": stored_id}}),
        ("/v1/messages/count_tokens", {"messages": [{"content": [image]}]}),
    ]


def made_by_a_tool(route, stream):
    """An answer that made a container and a file in it."""
    body = json.loads(Reply.completion(route=route).body)
    if route == "/v1/messages":
        result = {"content": {"content": [{"type": "code_execution_output", "file_id": "file_1"}]}}
        body |= {"container": {"id": "cntr_1"}, "content": [result]}
        events = [{"type": "message_start", "message": body}, {"type": "message_stop"}]
    else:
        cited = [{"type": "container_file_citation", "file_id": "file_1"}, {"file_id": "file_ours"}]
        body["output"] = [{"container_id": "cntr_1"}, {"content": [{"annotations": cited}]}]
        events = [{"type": "response.completed", "response": body}]
    if stream:
        return Reply.stream(*(f"data: {json.dumps(event)}\n\n" for event in events))
    return Reply.json(200, body)


@pytest.mark.parametrize(("route", "stream"), [("/v1/responses", True), ("/v1/messages", False)])
def test_on_a_shared_key_a_request_names_only_what_it_made_or_the_operator_shares(
    start, upstream, spare, route, stream
):
    gateway = start(
        connection("main", upstream.url) + connection("spare", spare.url, 'shared_ids = ["vs_*"]')
    )
    upstream.script(made_by_a_tool(route, stream))
    assert gateway.ask("POST", route, json=CHAT | {"stream": stream, "store": False}).is_success
    upstream.script()
    (stranger,) = gateway.keys(1)
    _, on_own_key = gateway.add_account(upstream_key="fake-own-upstream-key-0002")

    def served_by(key, stored_id):
        outcomes = set()
        for path, named in naming(stored_id):
            before = len(upstream.requests), len(spare.requests)
            answer = gateway.ask("POST", path, key, json={"model": "m"} | named)
            calls = len(upstream.requests) - before[0], len(spare.requests) - before[1]
            called = {(1, 0): "main", (0, 1): "spare"}.get(calls)
            outcomes.add(called or answer.json()["error"]["reason"])
        return outcomes

    for made in ("cntr_1", "file_1"):
        assert served_by(gateway.key, made) == {"main"}
        assert served_by(stranger, made) == served_by(on_own_key, made) == {"unknown_response"}
    assert served_by(gateway.key, "file_ours") == {"unknown_response"}
    assert served_by(stranger, "vs_handbook") == {"spare"}
    assert served_by(on_own_key, "file_uploaded_at_the_provider") == {"main"}


def reasoning(text, stream):
    item = {"type": "reasoning", "summary": [], "encrypted_content": text}
    if stream:
        done = json.dumps({"type": "response.output_item.done", "item": item})
        return Reply.stream(f"data: {done}\n\n", 0.05, ending="cut")
    return Reply.json(200, {"id": "resp_1", "status": "completed", "output": [item]})


@pytest.mark.parametrize("stream", [False, True])
def test_encrypted_reasoning_stays_where_it_can_be_read(pair, upstream, spare, stream):
    def turn(*texts, stream=False):
        items = [{"type": "reasoning", "encrypted_content": text} for text in texts]
        asked = {"model": "m", "store": False, "input": items, "stream": stream}
        answer = pair.ask("POST", "/v1/responses", json=asked)
        return pair.story(answer)[0].connection, answer.headers.get("x-should-retry")

    upstream.script(reasoning("of main", stream), Reply(500))
    spare.script(reasoning("of spare", stream), Reply.completion(route="/v1/responses"))
    turn(stream=stream)

    assert [turn("of main"), turn("of main"), turn("never seen")] == [("main", "true")] * 3
    assert turn(stream=stream)[0] == "spare"
    upstream.script()
    pair.clock.advance(200)
    assert [turn("of spare"), turn()] == [("spare", None), ("main", None)]

    # Without the store the first connection is a guess, so its refusal must not end the session.
    upstream.script(Reply.json(400, {"error": {"code": "invalid_encrypted_content"}}))
    assert turn("never seen") == ("main", "false")
    rename(pair, "stored_responses", "away")
    assert turn("of spare") == ("main", "true")


def test_encrypted_reasoning_stays_when_another_connection_is_put_first(start, upstream, spare):
    alone = start(connection("spare", spare.url))
    spare.script(reasoning("of spare", stream=False))
    made = alone.sdk().responses.create(model="m", input="Hi.", store=False)

    both = start(connection("main", upstream.url) + connection("spare", spare.url))
    both.sdk(alone.key).responses.create(model="m", input=made.output, store=False)

    assert (len(upstream.requests), len(spare.requests)) == (0, 2)


@pytest.mark.parametrize(
    ("later", "reason"), [("", "unknown_response"), ('models = ["other"]', "unknown_model")]
)
def test_a_thread_is_replayed_when_its_connection_cannot_serve_it(
    start, upstream, spare, later, reason
):
    before = start(connection("spare", spare.url))
    response = store_one(before)
    sdk = before.anthropic()
    thread = sdk.beta.messages.thread(model="m", max_tokens=9)
    thread.send({"role": "user", "content": "One."})
    narrowed = later and connection("spare", spare.url) + later
    after = start(connection("main", upstream.url) + narrowed)
    sdk.base_url = after.url

    assert thread.send({"role": "user", "content": "Two."}).content[0].text == "Hello there."
    assert len(upstream.requests[-1].json()["messages"]) == 3
    follow_up = {"model": "m", "previous_response_id": response.id}
    refused = after.ask("POST", "/v1/responses", before.key, json=follow_up)
    assert refused.json()["error"]["reason"] == reason


@pytest.mark.parametrize(
    ("status", "details"),
    [
        (404, {"error_code": "thread_not_found"}),
        (400, {"error_code": "thread_continue_in_flight"}),
        (400, {"error_code": "thread_unsupported_request", "unsupported": ["mcp_servers"]}),
        (None, None),
    ],
)
def test_the_sdk_recovers_a_thread_as_it_does_directly(pair, upstream, spare, status, details):
    error = {
        "type": "invalid_request_error",
        "message": "Another is in flight.",
        "details": details,
    }
    upstream.script(Reply(500))
    pair.chat(pair.key)
    thread = pair.anthropic().beta.messages.thread(
        model="m", max_tokens=9, unsupported_request_behavior="continue_unthreaded"
    )
    thread.send({"role": "user", "content": "One."})
    upstream.script()
    pair.clock.advance(60)

    thread.send({"role": "user", "content": "Two."})
    assert spare.requests[-1].json()["thread"]["type"] == "continue"

    if status:
        spare.script(Reply.json(status, {"type": "error", "error": error}))
    else:
        with pair.store.write() as db:
            db.execute(text("DELETE FROM stored_responses"))
    assert thread.send({"role": "user", "content": "Three."}).content[0].text == "Hello there."
    assert len(upstream.requests[-1].json()["messages"]) == 5
    assert pair.troubles("spare") == []


def test_an_id_that_a_model_chose_for_its_tool_call_is_nobodys(gateway, upstream):
    call = {"type": "function_call", "id": "call_0", "call_id": "call_0", "name": "look"}
    upstream.script(Reply.json(200, {"id": "resp_1", "status": "completed", "output": [call]}))
    asked = {"model": "m", "input": [call]}

    for key in gateway.keys(2):
        assert gateway.ask("POST", "/v1/responses", key, json=asked).status_code == 200


@pytest.mark.parametrize("is_saved", [True, False])
def test_each_account_that_was_given_a_cached_answer_may_replay_it(gateway, upstream, is_saved):
    cached = json.loads(Reply.completion(route="/v1/responses").body)
    cached["output"].insert(0, {"type": "reasoning", "id": "rs_1", "summary": []})
    upstream.script(Reply.json(200, cached))
    first, second, stranger = gateway.keys(3)

    def status(key, **asked):
        return gateway.ask("POST", "/v1/responses", key, json={"model": "m"} | asked).status_code

    if not is_saved:
        rename(gateway, "stored_responses", "away")
    assert [status(key, input="Hi.") for key in (first, second)] == [200, 200]
    if not is_saved:
        rename(gateway, "away", "stored_responses")

    for item in cached["output"]:
        assert [status(key, input=[item]) for key in (stranger, first, second)] == [400, 200, 200]
    assert status(second, previous_response_id=cached["id"]) == 400


def test_nothing_is_noted_of_a_response_that_is_not_stored(gateway):
    gateway.sdk().responses.create(model="m", input="Hi.", store=False)

    assert gateway.rows("stored_responses") == []


def test_a_paid_answer_outlives_a_store_that_is_away(gateway):
    rename(gateway, "stored_responses", "away")
    response = store_one(gateway)
    assert gateway.ask("GET", f"/v1/responses/{response.id}").status_code == 200
    assert gateway.ask("GET", "/v1/responses/resp_other").status_code == 503
    for item, status in [
        ({"role": "assistant", "content": "Hi."}, 200),
        ({"type": "reasoning", "encrypted_content": "abc"}, 200),
        ({"type": "reasoning", "summary": []}, 503),
        ({"type": "image_generation_call", "call_id": "a"}, 503),
    ]:
        for store in (True, False):
            asked = {"model": "m", "store": store, "input": [item | {"id": f"rs_{'0' * 32}"}]}
            assert gateway.ask("POST", "/v1/responses", json=asked).status_code == status, item

    rename(gateway, "away", "stored_responses")
    assert eventually(lambda: gateway.rows("stored_responses", id=response.id))


def test_polling_a_response_that_has_failed_is_told_once(gateway, upstream):
    response = store_one(gateway)
    error = {"code": "server_error", "message": "Shard 7 fell over."}
    upstream.script(Reply(200, json.dumps({"id": response.id, "status": "failed", "error": error})))

    with pytest.raises(openai.InternalServerError) as raised:
        gateway.sdk().responses.retrieve(response.id)

    assert "Shard" not in str(raised.value)
    assert len(upstream.requests) == 2
    assert gateway.troubles() == []
