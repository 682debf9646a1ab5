"""From a guess to a rule: the list, the block to paste, and the replay."""

import json
import time
import tomllib

import pytest

from tellwhy import diagnose
from tellwhy.testing import Reply
from tellwhy_services.queries.unrecognised import list_changes, list_unrecognised
from tellwhy_services.settings.rules import DiagnosisSection
from tests.support.processes import eventually
from tests.support.records import record_request

EXPIRED = "Avain {} on vanhentunut, pyydä uusi"


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


def store_error(store, status, body, headers=None, **fields):
    found = diagnose(status, body, headers)
    recorded = {"cause": found.cause, "reason": found.reason, "detail": found.detail}
    recorded |= {"basis": found.basis, "upstream_status": status, "connection": "main"}
    return record_request(store, time.time(), "bad_request", **recorded | fields)


def rules_in(block):
    return DiagnosisSection(**tomllib.loads(block)["diagnosis"]).as_rules()


def test_guesses_are_grouped_whatever_their_ids(store):
    for number, account in enumerate(["ann", "bob", "bob"]):
        latest = store_error(store, 400, error(EXPIRED.format(f"k{number}")), account_id=account)
    # As the release stored them, with no basis.
    store_error(store, 418, "Teepannu", basis=None)
    store_error(store, 403, "Key limit exceeded", basis=None)
    store_error(store, 200, "", basis=None)
    store_error(store, 418, "Teepannu", source="cooldown")
    store_error(store, 429, error("No.", code="insufficient_quota"))

    expired, teapot = list_unrecognised(store)
    assert (expired.status, expired.count, expired.accounts) == (400, 3, ["bob", "ann"])
    assert (expired.connections, expired.request_id) == (["main"], latest)
    assert (teapot.detail, teapot.count) == ("status 418: Teepannu", 1)
    assert list_unrecognised(store, since=time.time() + 1) == []
    assert list_unrecognised(store, rules_in(expired.rule)) == [teapot]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, error('x"]\n[[connections]]\nname = "evil" # (a|b)* \\ """ \x1b[2J\x7f')),
        (400, error("Malli some-big-one ei vastaa")),
        (400, error("pitkä " * 200)),
        (400, error("鍵" * 200 + "\ud83c")),
        (200, error("Ei käy", code=400)),
        (500, error("", code="E77")),
        (418, ""),
        (403, "<html><h1>Ei &amp; ei</h1></html>"),
    ],
)
def test_the_block_is_one_rule_that_matches_the_error(sqlite_store, status, body):
    store_error(sqlite_store, status, body)
    [found] = list_unrecognised(sqlite_store)
    assert list(tomllib.loads(found.rule)) == ["diagnosis"]
    assert found.rule.replace("\n", "").isprintable()
    [rule] = rules_in(found.rule)
    sent = b'{"model": "some-big-one"}'
    assert diagnose(status, body, rules=[rule], request=sent).rule == rule.name
    assert list_unrecognised(sqlite_store, [rule]) == []


@pytest.mark.parametrize(
    ("status", "stored", "guess"),
    [
        (400, ["bad_request", "refuses_everyone"], "forbidden"),
        (400, ["refuses_everyone", "bad_request"], "forbidden"),
        (400, ["bad_request"], "bad_request"),
        (404, ["wrong_path"], "unknown_route"),
    ],
)
def test_the_guess_and_its_rule_agree_with_what_the_gateway_saw(store, status, stored, guess):
    for reason in stored:
        store_error(store, status, error(EXPIRED.format("k1")), reason=reason)
    [found] = list_unrecognised(store)
    [rule] = rules_in(found.rule)
    assert (found.reason, rule.reason) == (guess, guess)
    assert ("every account was refused" in found.rule) == ("refuses_everyone" in stored)


def test_a_replay_under_the_same_rules_changes_nothing(sqlite_store):
    store_error(sqlite_store, 429, error("Slow down"), {"retry-after": "90000"})
    store_error(sqlite_store, 429, error("No.", type="a_error", code="insufficient_quota"))
    store_error(sqlite_store, 404, "", reason="wrong_path")
    assert list_changes(sqlite_store, []) == (3, [])


def test_a_pasted_rule_shows_in_the_replay_and_empties_the_list(cli, sqlite_store):
    store_error(sqlite_store, 400, error(EXPIRED.format("k1")), account_id="ann")
    config = cli.folder / "tellwhy.toml"
    config.write_text(f"data_dir = {json.dumps(str(sqlite_store.path.parent))}\n")

    shown = cli("unrecognised").stdout
    block = next(part for part in shown.split("\n\n") if part.startswith("[[diagnosis.rules]]"))
    with config.open("a", encoding="utf-8") as file:
        file.write(block.replace("bad_request", "bad_key"))

    [change] = cli.json("diagnose", "--replay")
    assert (change["reason"], change["new_reason"]) == ("bad_request", "bad_key")
    assert (change["count"], change["accounts"]) == (1, ["ann"])
    assert cli.json("unrecognised") == []


def test_a_gateways_guess_is_listed_with_its_account(serve, cli, upstream):
    served = serve()
    account, key = served.add_account()
    upstream.script(Reply.error(400, EXPIRED.format("k1")), Reply.capped_key())
    assert [served.chat(key).status_code for _ in range(2)] == [400, 503]
    [found] = eventually(lambda: cli.json("unrecognised"))
    assert (found["status"], found["count"], found["accounts"]) == (400, 1, [account.id])
    assert found["detail"] == f"status 400: {EXPIRED.format('k1')}"
