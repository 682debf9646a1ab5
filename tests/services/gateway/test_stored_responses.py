"""One account can never read, continue or delete another's stored response."""

import json
import time

import openai
import pytest
from sqlalchemy import text

from tellwhy.testing import Reply
from tellwhy_services.gateway import ownership
from tests.support.gateway import connection
from tests.support.processes import eventually


def store_one(gateway, stream=False):
    sdk, asked = gateway.sdk(), {"model": "m", "input": "Hi."}
    if not stream:
        return sdk.responses.create(**asked)
    return list(sdk.responses.create(**asked, stream=True))[-1].response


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


@pytest.mark.parametrize(("last", "status"), [({"role": "user"}, 200), ({"id": "msg_1"}, 400)])
def test_an_input_of_an_odd_shape_is_refused_only_if_it_holds_an_id(gateway, last, status):
    asked = {"model": "m", "input": ["a bare text", last]}

    assert gateway.ask("POST", "/v1/responses", json=asked).status_code == status


def test_nothing_is_noted_of_a_response_that_is_not_stored(gateway):
    gateway.sdk().responses.create(model="m", input="Hi.", store=False)

    assert gateway.rows("stored_responses") == []


def test_a_paid_answer_outlives_a_store_that_is_away(gateway):
    def rename(old, new):
        with gateway.store.write() as db:
            db.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))

    rename("stored_responses", "away")
    response = store_one(gateway)
    assert gateway.ask("GET", f"/v1/responses/{response.id}").status_code == 200
    assert gateway.ask("GET", "/v1/responses/resp_other").status_code == 503

    rename("away", "stored_responses")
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
