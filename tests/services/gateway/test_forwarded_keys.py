"""In front of another gateway, whose customers keep their keys."""

import hashlib

import pytest

from tellwhy.testing import Reply
from tellwhy_services.store.accounts import Accounts, Status
from tests.support.gateway import CHAT, connection
from tests.support.processes import eventually

THEIRS = "their-virtual-key-0123456789"
UNKNOWN = Reply.json(
    401,
    {"error": {"message": f"Invalid proxy server token passed: {THEIRS}", "type": "auth_error"}},
)
BUDGET = Reply.json(
    400,
    {"error": {"message": "Budget has been exceeded! Max budget: 30", "type": "budget_exceeded"}},
)


def relayed(status, kind, words):
    message = f"litellm.{kind}: OpenrouterException - {words}. Received Model Group=test-model"
    return Reply.json(status, {"error": {"message": message, "code": str(status)}})


@pytest.fixture
def front(start, upstream, spare):
    theirs = f'[[connections]]\nname = "main"\nbase_url = "{upstream.url}"\n'
    theirs += 'forward_keys = true\nrouter = true\nkey_header = "X-Acme-Key"\n'
    return start(theirs + connection("spare", spare.url))


def forwarded_accounts(gateway):
    return [one for one in Accounts(gateway.store, gateway.settings).all() if one.is_unclaimed]


def test_a_key_goes_to_that_connection_as_it_came_and_is_written_nowhere(front, upstream, spare):
    answer = Reply.completion()
    down = {"x-litellm-response-cost": "0.1", "x-ratelimit-limit": "9", "llm_provider-org": "ours"}
    down |= {"x-litellm-model-api-base": "https://ours.example", "x-never-heard-of": "ours"}
    upstream.script(Reply(200, answer.body, answer.headers | down), Reply(500), UNKNOWN)

    served = front.http.post(
        f"{front.url}/v1/chat/completions",
        json=CHAT,
        headers={"x-api-key": THEIRS, "x-litellm-tags": "a"},
    )
    statuses = [front.chat(THEIRS).status_code for _ in range(2)]

    assert (served.status_code, statuses, spare.requests) == (200, [503, 401], [])
    sent = upstream.requests[0].headers
    assert (sent["x-api-key"], sent["x-litellm-tags"], "authorization" in sent) == (
        THEIRS,
        "a",
        False,
    )
    assert down.keys() & served.headers.keys() == {"x-litellm-response-cost", "x-ratelimit-limit"}
    (account,) = eventually(lambda: forwarded_accounts(front))
    assert account.keys[0].hash == hashlib.sha256(THEIRS.encode()).hexdigest()
    assert front.story(served)[0].account_id == account.id
    tables = ("requests", "spans", "logs", "accounts", "connection_health")
    assert THEIRS not in str([front.rows(table) for table in tables])


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_only_a_forwarded_key_may_leave_the_model_to_its_gateway(front, upstream, spare, route):
    asked = {"messages": CHAT["messages"]}

    assert front.ask("POST", route, THEIRS, json=asked).status_code == 200
    assert upstream.requests[0].json() == asked
    assert (front.ask("POST", route, json=asked).status_code, spare.requests) == (400, [])


SPELLINGS = [
    {"authorization": "bearer {}"},
    {"authorization": "Basic {}"},
    {"authorization": "Bearer Bearer  {}"},
    {"authorization": "AWS4-HMAC-SHA256 Credential=Bearer {}/20260101/us-east-1/bedrock"},
    {"x-litellm-api-key": "bearer {}", "authorization": "Bearer a-sign-in-token"},
    {"x-litellm-api-key": "Basic {}"},
    {"api-key": "{}", "x-api-key": "a-decoy"},
    {"x-api-key": "{}", "api-key": "a-decoy", "authorization": "Bearer a-sign-in-token"},
    {"x-goog-api-key": "{}"},
    {"x-acme-key": "Bearer {}", "authorization": "Bearer not-used"},
    {"authorization": "Bearer {}", "x-a-key-header-that-we-were-not-told-of": "Bearer a-decoy"},
    {"ocp-apim-subscription-key": "{}", "litellm_user_api_key": "a-decoy"},
]


def test_a_key_is_one_caller_however_it_is_spelled_and_goes_upstream_alone(front, upstream):
    def statuses():
        url = f"{front.url}/v1/chat/completions"
        spelled = ({name: form.format(THEIRS) for name, form in one.items()} for one in SPELLINGS)
        return {front.http.post(url, json=CHAT, headers=one).status_code for one in spelled}

    account, _ = front.add_account(key=THEIRS)
    eventually(lambda: front.story(front.chat(THEIRS))[0].account_id == account.id)

    assert statuses() == {200}
    names = {name for spelling in SPELLINGS for name in spelling}
    for request in upstream.requests:
        (sent,) = (value for name, value in request.headers.items() if name in names)
        assert sent.removeprefix("Bearer ") == THEIRS

    Accounts(front.store, front.settings).change(account.id, status=Status.CANCELLED)
    eventually(lambda: statuses() == {402})
    assert front.chat(f"{THEIRS[:5]}Bearer {THEIRS[5:]}").status_code == 401
    for path in ("/gemini/v1/a:b", "/v1/a:generateContent"):
        assert front.ask("POST", f"{path}?%6Bey={THEIRS}", "a-decoy").status_code == 402
    assert forwarded_accounts(front) == []


def test_base_urls_without_v1_and_a_keys_own_information_work(front, upstream):
    upstream.script(Reply.completion(), Reply.json(200, {"spend": 1}))

    chat = front.ask("POST", "/chat/completions", THEIRS, json=CHAT)
    others = [front.ask("GET", path, THEIRS) for path in ("/key/info?key=1", "/files/f-1?key=2&a")]

    assert front.story(chat)[0].route == "/v1/chat/completions"
    assert [one.json() for one in others] == [{"spend": 1}] * 2
    paths = [request.path for request in upstream.requests]
    assert paths == ["/v1/chat/completions", "/key/info?key=1", "/files/f-1?a"]


def test_our_own_keys_never_go_there(front, upstream, spare):
    assert front.chat(front.key).status_code == 200
    assert front.chat("tw_removed-or-mistyped-0123456789").status_code == 401
    assert front.ask("POST", "/v1/audio/speech").status_code == 400
    assert (upstream.requests, len(spare.requests)) == ([], 1)


@pytest.mark.parametrize("reply", [UNKNOWN, Reply(429), Reply(400), Reply(500)])
def test_made_up_keys_make_no_accounts(front, upstream, reply):
    upstream.script(reply)
    upstream.script(Reply.completion(), key=THEIRS)

    assert all(front.chat(f"made-up-key-{number:020}").is_error for number in range(5))
    assert front.chat(THEIRS).status_code == 200

    assert len(eventually(lambda: forwarded_accounts(front))) == 1


def test_their_budget_is_the_allowance_and_what_they_relay_is_not(front, upstream):
    upstream.script(
        relayed(403, "APIError", "Key limit exceeded (total limit)"),
        relayed(402, "APIError", "Insufficient credits"),
        relayed(401, "AuthenticationError", "User not found"),
        Reply.completion(),
        BUDGET,
    )

    answers = [front.chat(THEIRS) for _ in range(5)]

    assert [answer.status_code for answer in answers] == [503, 503, 503, 200, 402]
    (event,) = front.rows("events")
    assert event.account_id == eventually(lambda: forwarded_accounts(front))[0].id


def test_a_budget_that_names_nobody_is_the_operators_once_another_key_meets_the_same(
    front, upstream
):
    def status(key, cost):
        said = f"Budget has been exceeded! Current cost: {cost}, Max budget: 30.0"
        upstream.script(Reply.json(400, {"error": {"message": said, "type": "budget_exceeded"}}))
        return front.chat(f"{THEIRS}-{key}").status_code

    assert [status("ann", 30.02), status("ann", 30.02), status("bob", 30.11)] == [402] * 3
    assert [status("eve", 30.11), status("bob", 30.11)] == [503] * 2


def test_what_a_router_relays_reaches_only_that_model(start, upstream):
    gateway = start(connection("main", upstream.url, "router = true"))
    upstream.script(relayed(402, "APIError", "Insufficient credits"), Reply.completion())

    statuses = [gateway.chat(gateway.key, model=model).status_code for model in "aab"]

    assert (statuses, len(upstream.requests)) == ([503, 503, 200], 2)


def test_their_other_routes_pass_through_and_their_admin_routes_do_not(front, upstream):
    audio = Reply(200, [b"\x00\xff{", b"\n\nsound"], {"content-type": "audio/mpeg"})
    failed_job = {"id": "ft-1", "status": "failed", "error": {"message": "Bad file."}}
    upstream.script(audio, Reply.json(200, failed_job), BUDGET)

    spoken = front.ask("POST", "/v1/audio/speech?a=1", THEIRS, files={"file": b"\x01"})
    job = front.ask("GET", "/v1/fine_tuning/jobs/ft-1", THEIRS)
    capped = front.ask("POST", "/v1/images/generations", THEIRS, json={})

    assert (spoken.content, spoken.headers["content-type"]) == (b"\x00\xff{\n\nsound", "audio/mpeg")
    assert upstream.requests[0].path == "/v1/audio/speech?a=1"
    assert upstream.requests[0].headers["content-type"].startswith("multipart/form-data; boundary=")
    assert (job.json(), capped.json()["error"]["code"]) == (failed_job, "allowance_exhausted")
    for path in (
        *("/key/generate", "/v1/%2e%2e/key/generate", "/v1/%252e%252e/key/list", "/v1/key/list"),
        *("/v1/responses/..%2F..%2Fkey%2Flist", "/v1//key/list", "/v1/mcp/server"),
        *("/v1/model/info", "/model/info", "/v1/mcp/sessions", "/v1/agents", "/V1/agents"),
        *("/key/info/../list", "/openai/%2e%2e/key/list", "/global/spend", "/user/info/x"),
    ):
        assert front.ask("GET", path, THEIRS).status_code == 400, path
    assert len(upstream.requests) == 3


@pytest.mark.parametrize("reply", [Reply(304), Reply.json(200, {"error": {"message": "Row 1."}})])
def test_what_is_fetched_from_their_other_routes_is_no_error(front, upstream, reply):
    upstream.script(reply)

    fetched = front.ask("GET", "/v1/files/f/content", THEIRS)

    assert (fetched.status_code, fetched.text) == (reply.status, reply.body or "")


def test_a_forwarded_key_buys_no_shared_key_once_forwarding_ends(front, start):
    assert front.chat(THEIRS).status_code == 200
    eventually(lambda: forwarded_accounts(front))

    assert start().chat(THEIRS).status_code == 401
