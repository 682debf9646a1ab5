import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from sqlalchemy import select, update

from tellwhy_services.cli import main
from tellwhy_services.errors import Conflict, InputError, NotFound
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption, schema
from tellwhy_services.store.accounts import Accounts, Status, forwarded_account_id, hash_key
from tests.support.gateway import SECRET, config, connection

OWN = {"upstream_key": "fake-own-upstream-key-0002", "connection": "main"}
CONNECTIONS = [{"name": name, "base_url": "http://127.0.0.1:1/v1"} for name in ("main", "other")]


@pytest.fixture
def accounts(store, monkeypatch):
    monkeypatch.setenv("TELLWHY_SECRET_KEY", SECRET)
    return Accounts(store, Settings(connections=CONNECTIONS))


def test_a_change_keeps_what_it_does_not_name_and_readers_see_each_in_order(accounts):
    first, _ = accounts.add(name="First", limit_usd=30, **OWN)
    second, _ = accounts.add(name="Second")

    changed = accounts.change("First", status=Status.PAST_DUE)

    assert (changed.limit_usd, changed.keys) == (30, first.keys)
    assert encryption.decrypt(changed.sealed_upstream_key) == OWN["upstream_key"]
    assert accounts.changed_after(first.revision) == [second, changed]


def test_what_makes_no_sense_is_refused_and_changes_nothing(accounts):
    account, _ = accounts.add(name="Taken", **OWN)
    refused = {
        "needs the account's own upstream key": {"name": "A", "limit_usd": 5},
        "go together": {"name": "A", "upstream_key": "fake-key-without-connection"},
        "No connection is named": {"name": "A", **OWN, "connection": "typo"},
        "zero or more": {"name": "A", **OWN, "limit_usd": float("nan")},
        "printable": {"name": "A\x1b[2J"},
        "already named": {"name": "Taken"},
    }

    for told, values in refused.items():
        with pytest.raises(InputError, match=told):
            accounts.add(**values)
    with pytest.raises(InputError, match="one connection only"):
        accounts.change("Taken", connection="other")
    assert accounts.all() == [account]


def active_hashes(account):
    return [key.hash for key in account.active_keys]


def hashes(*keys):
    return [hash_key(key.encode()) for key in keys]


def test_each_key_is_revoked_or_rotated_alone_and_stays_known(accounts):
    _, first = accounts.add(name="Ann")
    _, web, web_secret = accounts.add_key("Ann", "web")
    _, _, mobile = accounts.add_key("Ann", "mobile")

    accounts.revoke_key("Ann", web.id)
    rotated = [accounts.rotate("Ann", "mobile")[1] for _ in range(6)]

    (ann,) = accounts.changed_after(0)
    assert active_hashes(ann) == hashes(first, rotated[-1])
    assert [key.name for key in ann.active_keys] == [None, "mobile"]
    assert accounts.add_forwarded(web.hash) == ann
    with pytest.raises(Conflict, match="once had this key"):
        accounts.add(name="Bob", key=mobile)
    with pytest.raises(Conflict, match="stays revoked"):
        accounts.add_key("Ann", "web", web_secret)
    with pytest.raises(NotFound) as raised:
        accounts.revoke_key("Ann", first)
    assert first not in str(raised.value)
    accounts.add_key("Ann", "mobile")
    with pytest.raises(InputError, match="2 keys have this name"):
        accounts.revoke_key("Ann", "mobile")


def test_what_the_previous_release_writes_of_a_key_wins(accounts, store):
    _, first = accounts.add(name="Ann", id="cus_1")
    _, _, second = accounts.add_key("Ann", "web")
    with store.read() as db:
        assert db.scalars(select(schema.accounts.c.key_hash)).all() == hashes(first)

    def written(**columns):
        with store.write() as db:
            db.execute(update(schema.accounts).values(**columns))
        return active_hashes(accounts.changed_after(0)[0])

    rotated = written(key_hash="a" * 64, retired_key_hashes=hashes(first)[0])
    assert set(rotated) == {"a" * 64, *hashes(second)}
    assert written(name=None, key_hash=None, retired_key_hashes=None) == []
    assert written(name="Another with this id", key_hash="b" * 64) == ["b" * 64]


def test_replicas_make_one_account_for_a_forwarded_key(accounts):
    key_hash = hash_key(b"fake-forwarded-key-0003")

    with ThreadPoolExecutor(4) as pool:
        made = set(pool.map(accounts.add_forwarded, [key_hash] * 8))

    (account,) = accounts.all()
    assert made == {account}
    assert (account.id, account.status, account.keys[0].minted) == (
        "acct_9bd580fbf77337e5",
        "active",
        False,
    )
    assert forwarded_account_id(key_hash) == account.id
    blocked = accounts.change(account.id, status=Status.CANCELLED)
    assert accounts.add_forwarded(key_hash) == blocked


def test_an_accounts_life_on_the_command_line(tmp_path, monkeypatch):
    def run(*args):
        env = {"THEIRS": OWN["upstream_key"], "TELLWHY_SECRET_KEY": None, "COLUMNS": "200"}
        env |= {"HOME": str(tmp_path), "XDG_CONFIG_HOME": None}
        return CliRunner(env=env).invoke(main, ["accounts", *args])

    def shown(*args):
        return json.loads(run(*args, "--json").stdout)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "tellwhy.toml").write_text(config(connection("main", "http://127.0.0.1:1/v1")))
    own_key = ["--connection", "main", "--upstream-key-env", "THEIRS", "--limit-usd", "30"]
    name = "[bold]Zoë's; DROP TABLE accounts"

    added = shown("add", name, *own_key)
    changed = shown("set", name, "--status", "trialing", "--allow-shared-keys")
    rotated = shown("rotate", added["id"])

    assert (added["allow_shared_keys"], changed["allow_shared_keys"]) == (False, True)
    assert (rotated["status"], rotated["limit_usd"]) == ("trialing", 30)
    assert rotated["key"] != added["key"]
    assert name in run("list").stdout
    stored = b"".join(path.read_bytes() for path in (tmp_path / ".tellwhy").iterdir())
    for secret in (added["key"], rotated["key"], OWN["upstream_key"]):
        assert secret.encode() not in stored
    (secret_file,) = tmp_path.rglob("secret.key")
    assert stat.S_IMODE(secret_file.stat().st_mode) == 0o600

    second = shown("keys", "add", name, "--name", "mobile")
    assert "Say which key" in run("rotate", name).stderr
    left = shown("keys", "revoke", name, "mobile")
    assert {"id": second["key_id"], "name": "mobile", "active": False} in left
    assert [key["active"] for key in shown("keys", "list", name)] == [True, False, False]

    assert run("remove", name).exit_code == 0
    assert run("set", added["id"], "--status", "active").exit_code == 2
