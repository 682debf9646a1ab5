"""Several gateways on PostgreSQL and Redis."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.queries.search import explain
from tellwhy_services.store.opening import open_postgres
from tests.support.gateway import config, connection
from tests.support.load import ids, load
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"
HOOK_SECRET = {"HOOK": "whsec_" + "A" * 32}


@pytest.fixture
def replicas(serve, cli, upstream, postgres_url, redis):
    def start(count=2, **toml):
        top = f'database_url = "{postgres_url}"\nredis_url = "{redis.url}"'
        (cli.folder / "tellwhy.toml").write_text(
            config(connection("main", upstream.url), top=top, **toml)
        )
        # Together, so that they race to migrate the empty database.
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda _: serve(env=HOOK_SECRET), range(count)))

    return start


def test_a_killed_replica_loses_no_older_failure_or_event(replicas, upstream, postgres_url):
    with ScriptedUpstream() as consumer:
        consumer.script(Reply(204))
        sink = f'[[analytics.sinks]]\ntype = "webhook"\nurl = "{consumer.url}"\nsecret_env = "HOOK"'
        first, second = replicas(
            gateway='rate_limit = "9999/second"', rest=f'{sink}\n[alerts]\ndark_after = "0"'
        )
        key = first.add_account(upstream_key=OWN_KEY)[1]
        upstream.script(Reply.capped_key())
        with load((first.url, key), (second.url, key)) as answers:
            eventually(lambda: answers and answers[-1][0] - answers[0][0] > 2.5)
            killed_at = time.time()
            first.process.kill()

        def delivered(name):
            return [
                one.json()["request_id"] for one in consumer.requests if one.json()["event"] == name
            ]

        promised = ids(answers, killed_at - 1)
        eventually(lambda: promised <= set(delivered("pro_inference_cap_exhausted")), 90)
        eventually(lambda: delivered("account_dark"))
    with open_postgres(postgres_url) as store:
        assert {explain(store, request_id).code for request_id in promised} == {
            "allowance_exhausted"
        }
    assert len(first.cli("events", "--event", "account_dark", "--json").stdout.splitlines()) == 1


def test_limits_cooldowns_and_accounts_hold_across_replicas(replicas, cli, upstream):
    first, second = both = replicas(gateway='rate_limit = "6/hour"')
    account, key = first.add_account()
    assert [one.chat(key).status_code for one in both * 4] == [200] * 6 + [429] * 2

    cli.json("accounts", "set", account.id, "--status", "cancelled")
    eventually(lambda: [one.chat(key).status_code for one in both] == [402, 402])

    # Two accounts meet a dead key on one replica, so the other refuses a third without a call.
    upstream.script(Reply.dead_key())
    assert [first.chat(first.add_account()[1]).status_code for _ in range(2)] == [503, 503]
    upstream.script(Reply.completion())
    time.sleep(2)
    calls = len(upstream.requests)
    assert (second.chat(first.add_account()[1]).status_code, len(upstream.requests)) == (503, calls)


def test_without_redis_requests_flow_on_local_limits(replicas, redis):
    (gateway,) = replicas(1, gateway='rate_limit = "5/hour"')
    key = gateway.add_account()[1]
    redis.stop()
    assert [gateway.chat(key).status_code for _ in range(6)] == [200] * 5 + [429]
    assert [line["level"] for line in gateway.log() if "Redis" in line["message"]] == ["WARNING"]
    redis.start()
    eventually(lambda: gateway.chat(key).status_code == 200)
    assert "it counts requests" in gateway.cli("doctor").stdout
    assert (gateway.stop(), "Traceback" in gateway.log_path.read_text()) == (0, False)


def test_without_the_database_known_keys_are_served(replicas, cli, upstream, postgres):
    (gateway,) = replicas(1)
    key = gateway.add_account(upstream_key=OWN_KEY)[1]
    assert gateway.chat(key).status_code == 200
    postgres.stop()
    upstream.script(Reply.capped_key())
    capped, unknown = gateway.chat(key), gateway.chat("tw_perhaps_made_just_now")
    postgres.start()
    assert (capped.status_code, unknown.json()["error"]["code"]) == (402, "upstream_unavailable")
    line = eventually(lambda: cli("events", "--json").stdout)
    assert json.loads(line)["request_id"] == capped.headers["x-request-id"]


def test_a_live_store_is_backed_up_and_moved_to_postgresql(serve, cli, upstream, postgres_url):
    gateway = serve()
    key = gateway.add_account(upstream_key=OWN_KEY)[1]
    upstream.script(Reply.capped_key())
    story = gateway.explain(gateway.chat(key).headers["x-request-id"])
    (cli.folder / "restored").mkdir()
    cli.json("store", "backup", "restored/tellwhy.db")
    gateway.stop()

    renewed = {"TELLWHY_SECRET_KEY": "a-new-secret-0001"}
    top = f'data_dir = "restored"\ndatabase_url = "{postgres_url}"'
    (cli.folder / "tellwhy.toml").write_text(config(connection("main", upstream.url), top=top))
    assert cli.json("store", "copy")["requests"] == 1
    assert "already has accounts" in cli("store", "copy").stderr
    old = {"TELLWHY_OLD_SECRET_KEY": cli.env["TELLWHY_SECRET_KEY"]}
    assert cli.json("store", "rotate-secret", env=renewed | old) == {"resealed": 1}

    moved = serve(env=renewed)
    assert moved.explain(story["request_id"])["sentence"] == story["sentence"]
    assert moved.explain(moved.chat(key).headers["x-request-id"])["code"] == "allowance_exhausted"
