"""From whatever support was given to the request, and never to a wrong one."""

import json
import time
from urllib.parse import unquote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tellwhy_services.errors import InputError
from tellwhy_services.queries.pastes import parse_paste
from tellwhy_services.queries.search import explain
from tellwhy_services.queries.views import Matches
from tellwhy_services.store.accounts import Accounts
from tests.support.gateway import add_account
from tests.support.records import record_request

ID = "5599fa1b-7c3e-4d2a-9b64-de202591f718"
OTHER_ID = "4010c2d7-0a41-4f6e-8c55-31b7e90d6a22"
MESSAGE = "You've used your $30 allowance for this billing cycle."
SENTENCE = f"{MESSAGE} — It resets next cycle. https://acme.example/support"
KEY = "sk-proj-abcdefghijklmnopqrstuvwxyz012345"


@pytest.fixture
def stored(store):
    now = time.time()
    sentence = f"{SENTENCE} (req {ID})"
    ids = {"trace_id": "7d" * 16, "upstream_request_id": "gen-1766-AbCdEfGh"}
    record_request(store, now - 9, "allowance_exhausted", id=ID, sentence=sentence, **ids)
    record_request(store, now - 8, id=OTHER_ID)
    record_request(store, now - 7, "rate_limited", sentence="Too many requests for now. (req 1)")


def test_each_way_of_quoting_a_request_finds_it_and_only_a_sure_one_opens_it(client, stored):
    sure = [
        ID.upper(),
        ID.replace("-", ""),
        f"Ticket 123456 of 2026-12-26: {SENTENCE} (req {ID[:19]}\n> {ID[19:]})",
        "5599fa1b",
        ID.replace("-", "")[:16],
        f"request {ID.replace('-', '')[:12].upper()} failed",
        f"span_id=00f067aa0ba902b7 trace_id={'7d' * 16} request_id={ID}",
        "5599fa1b…f718",
        "it was 5599fa1b-...-de202591f718, I think",
        "7d" * 16,
        f"traceparent: 00-{'7d' * 16}-00f067aa0ba902b7-01",
        "gen-1766-AbCdEfGh",
    ]
    loose = {
        "req 5599fa": "begins with 5599fa",
        "5599": "begins with 5599",
        "5599...f718": "begins with 5599 and ends with f718",
        "id ends with de202591f718": "ends with de202591f718",
        "ends with 9b64de202591f718": "ends with 9b64de202591f718",
        "…F718": "ends with f718",
        "de202591f718": "contains de202591f718",
        "we saw 7c3e-4d2a in the log": "contains 7c3e-4d2a",
        "abcdefgh": "provider's id contains",
        f"Error code: 402 - {json.dumps({'error': {'message': SENTENCE}})}": SENTENCE,
        f"Hi,\n> {SENTENCE[:31]}\n> {SENTENCE[31:]}\nOrder 401000, key {KEY}": SENTENCE,
        f"It says {MESSAGE.upper()} Help!".replace("'", "\u2019"): MESSAGE,
        f"Ticket id 4010, colour #c2d70a: {MESSAGE}": MESSAGE,
        f"{SENTENCE} (req 5599f": f"{SENTENCE}” The request id begins with 5599f",
        "allowance for this billing": "allowance for this billing",
    }
    for pasted in sure:
        assert client.post("/search", data={"q": pasted}).url.path == f"/requests/{ID}", pasted
    for pasted, matched in loose.items():
        found = client.get("/api/search", params={"q": pasted}).json()
        assert [one["request_id"] for one in found["matches"]] == [ID], pasted
        assert matched in found["matched"], pasted
        page = client.post("/search", data={"q": pasted})
        assert (page.request.method, page.url.path, ID in page.text) == ("GET", "/search", True)
        assert "sk-proj" not in unquote_plus(str(page.url)), pasted


def test_the_strongest_id_wins_and_a_word_that_is_an_id_by_chance_gives_a_list(
    client, store, stored
):
    other = record_request(store, time.time(), client_request_id="100234")
    record_request(store, time.time(), client_request_id="5599fa1b")
    for pasted in (
        "Ticket #100234: please check request 5599fa1b",
        json.dumps({"pid": 100234, "trace_id": "7d" * 16}),
        json.dumps({"request_id": "100234", "trace_id": "7d" * 16}),
    ):
        assert client.post("/search", data={"q": pasted}).url.path == f"/requests/{ID}", pasted
    assert client.post("/search", data={"q": "100234"}).url.path == f"/requests/{other}"
    for pasted in ("Ticket #100234 is urgent", "Ticket #100234: please check request 6a242ed9"):
        page = client.post("/search", data={"q": pasted})
        assert (page.url.path, "caller&#39;s id is 100234" in page.text) == ("/search", True)
    assert "No stored request has the id 6a242ed9" in page.text


def test_of_two_ids_both_are_listed_or_the_missing_one_is_named(client, store, stored):
    gone = "00000000-0000-4000-8000-000000000000"
    for pasted, listed, missing in (
        (f"{ID} and {OTHER_ID}", [OTHER_ID, ID], []),
        (f"{ID} and req 4010c2d7", [OTHER_ID, ID], []),
        ("5599fa1b, 4010c2d7 and 6a242ed9", [OTHER_ID, ID], ["6a242ed9"]),
        (f"(req {gone}) (req {ID})", [ID], [gone]),
        (f"{ID} trace {'ee' * 16}", [ID], ["ee" * 16]),
    ):
        found = client.get("/api/search", params={"q": pasted}).json()
        assert ([one["request_id"] for one in found["matches"]], found["not_found"]) == (
            listed,
            missing,
        )
        again = client.post("/search", data={"q": pasted}).text
        assert all(one in again for one in (*listed, *missing)), pasted


@pytest.mark.parametrize(
    ("pasted", "is_timeout"),
    [
        ("openai.APITimeoutError: Request timed out.", True),
        ("httpx.ReadTimeout", True),
        ("AxiosError: timeout of 5000ms exceeded", True),
        ("context deadline exceeded (Client.Timeout exceeded while awaiting headers)", True),
        ("DOMException [AbortError]: This operation was aborted", True),
        ("we raised our timeout to 60s, and still get HTTP 402", False),
        ("  r = client.post(url, timeout=30)\nKeyError: 'choices'", False),
        ("Client(timeout=httpx.Timeout(30), ReadTimeout=5)", False),
        ("  except openai.APITimeoutError:\nValueError: no", False),
        ("httpx.ReadTimeout\n\nThen: openai.APIStatusError: Error code: 402", False),
        ("504 Gateway Timeout", False),
        ("except (RateLimitError, openai.APITimeoutError) as e:\nValueError: no", False),
        ("  if isinstance(e, TimeoutError):\nKeyError: 'choices'", False),
        ("my login timed out, and now the key is refused", False),
        ("Hi, our requests timed out all morning", True),
        ("MaxRetryError(Caused by ReadTimeoutError('Pool(port=443): Read timed out.'))", True),
        ("socket.timeout: timed out", True),
    ],
)
def test_only_a_timeout_error_is_taken_for_one(pasted, is_timeout):
    assert parse_paste(pasted).has_timeout_error == is_timeout


def test_explain_tells_a_likely_request_with_what_matched_and_lists_a_chance_one(store, stored):
    assert explain(store, ID).matched is None
    assert "begins with 5599fa" in explain(store, "5599fa").matched
    chance = explain(store, "4010")
    assert (type(chance), chance.matches[0].request_id) == (Matches, OTHER_ID)


def test_a_paste_that_finds_nothing_stays_in_the_box_without_its_key(client, stored):
    unknown = f"{SENTENCE} (req 00000000-0000-4000-8000-000000000000) {KEY}"
    page = client.post("/search", data={"q": unknown})
    assert (page.status_code, page.url.query) == (404, b"")
    assert ("(req 00000000-0000" in page.text, KEY in page.text) == (True, False)
    for blank in ("", "  "):
        assert client.post("/search", data={"q": blank}).status_code == 200


def test_another_services_request_and_account_may_have_ids_of_any_shape(client, store):
    known = {"id": "call/77?x", "account_id": "team/a b?c", "service": "LiteLLM-eu"}
    record_request(store, time.time(), "rate_limited", **known)
    record_request(store, time.time(), "rate_limited")

    for pasted in (known["id"], "TEAM/A"):
        page = client.post("/search", data={"q": pasted})
        assert (page.status_code, "LiteLLM-eu" in page.text) == (200, True), pasted
    assert client.get("/api/requests/call%2F77%3Fx").json()["verdict_from"] == "spans"
    for wanted, service in (("litellm", "LiteLLM-eu"), ("-", None)):
        listed = client.get("/api/failures", params={"service": wanted}).json()["failures"]
        assert [one["service"] for one in listed] == [service]


def test_matches_page_both_ways_with_a_total(client, store):
    now = time.time()
    made = [
        record_request(store, now - age, "allowance_exhausted", sentence=f"{SENTENCE} (req {age})")
        for age in range(23)
    ]
    pages = [
        client.get("/api/search", params={"q": SENTENCE, "offset": offset}).json()
        for offset in (0, 20)
    ]
    assert [(page["total"], page["more"]) for page in pages] == [(23, True), (23, False)]
    assert [one["request_id"] for page in pages for one in page["matches"]] == made


def test_an_account_is_found_by_any_part_of_its_name_or_by_its_id(client, settings, store):
    names = ["zeta Labs", "Émile & Fils", "alpha labs", "Beta", "Beta Two"]
    ids = {name: add_account(settings, store, name)[0].id for name in names}
    for name, id_ in ids.items():
        record_request(store, time.time(), "rate_limited", account_id=id_, model=f"GPT-{name}")

    def failing(**wanted):
        found = client.get("/api/failures", params=wanted).json()["failures"]
        return sorted(one["account_name"] for one in found)

    for pasted in ("emile", "ÉMILE &", ids["Émile & Fils"].upper(), ids["Émile & Fils"][-9:]):
        opened = client.post("/search", data={"q": pasted}).url.path
        assert opened == f"/accounts/{ids['Émile & Fils']}", pasted
    sound = add_account(settings, store, "Øresund Ærø Łódź")[0].id
    for pasted in ("oresund", "aero lodz"):
        assert client.post("/search", data={"q": pasted}).url.path == f"/accounts/{sound}"
    Accounts(store, settings).remove(sound)
    assert str(client.post("/search", data={"q": "LABS"}).url).endswith("/accounts?q=LABS")
    assert failing(account="LABS") == failing(model="LABS") == ["alpha labs", "zeta Labs"]
    assert failing(account="beta") == failing(model="GPT-Beta") == ["Beta"]
    listed, after = [], ""
    while after is not None:
        page = client.get("/api/accounts", params={"limit": 2, "after": after}).json()
        listed, after = listed + [one["name"] for one in page["accounts"]], page["next"]
    assert (listed, page["total"]) == ([names[i] for i in (2, 3, 4, 1, 0)], 5)

    # Of many numbered customers, the one whose whole id was typed is not on page three.
    for id_, name in (("420", "Ann"), ("42", "Zoe")):
        Accounts(store, settings).add(id=id_, name=name)
    page = client.post("/search", data={"q": "42"}).text
    assert page.index("Zoe") < page.index("Ann")


@given(st.text("0123456789abcdef-.… ()reqid:*\\u\x00", max_size=60) | st.text(max_size=60))
def test_any_text_gives_terms_that_a_database_takes_or_a_clear_error(pasted):
    try:
        terms = parse_paste(pasted)
    except InputError:
        return
    for term in (terms.whole, *terms.ids, *terms.words, *map("".join, terms.parts)):
        assert b"\x00" not in term.encode()
