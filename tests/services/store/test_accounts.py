import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tellwhy_services.errors import Conflict, InputError
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption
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

    assert (changed.limit_usd, changed.key_hash) == (30, first.key_hash)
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


def test_the_last_few_replaced_keys_stay_known_as_the_accounts_own(accounts):
    keys = [accounts.add(name="Ann")[1], *(accounts.rotate("Ann")[1] for _ in range(6))]

    (ann,) = accounts.changed_after(0)

    assert (ann.key_hash, *ann.retired_key_hashes) == tuple(
        hash_key(key.encode()) for key in reversed(keys[1:])
    )
    assert accounts.add_forwarded(ann.retired_key_hashes[-1]) == ann
    with pytest.raises(Conflict, match="once had this key"):
        accounts.add(name="Bob", key=keys[1])


def test_replicas_make_one_account_for_a_forwarded_key(accounts):
    key_hash = hash_key(b"fake-forwarded-key-0003")

    with ThreadPoolExecutor(4) as pool:
        made = set(pool.map(accounts.add_forwarded, [key_hash] * 8))

    (account,) = accounts.all()
    assert made == {account}
    assert (account.id, account.status, account.minted) == (
        "acct_9bd580fbf77337e5",
        "active",
        False,
    )
    assert forwarded_account_id(key_hash) == account.id
    blocked = accounts.change(account.id, status=Status.CANCELLED)
    assert accounts.add_forwarded(key_hash) == blocked


def test_an_accounts_life_on_the_command_line(cli):
    (cli.folder / "tellwhy.toml").write_text(config(connection("main", "http://127.0.0.1:1/v1")))
    own_key = ["--connection", "main", "--upstream-key-env", "THEIRS", "--limit-usd", "30"]
    name = "[bold]Zoë's; DROP TABLE accounts"

    added = cli.json("accounts", "add", name, *own_key, env={"THEIRS": OWN["upstream_key"]})
    assert cli.json("accounts", "set", name, "--status", "trialing")["limit_usd"] == 30
    rotated = cli.json("accounts", "rotate", added["id"])

    assert (rotated["status"], rotated["key"] != added["key"]) == ("trialing", True)
    assert name in cli("accounts", "list").stdout
    stored = b"".join(path.read_bytes() for path in (cli.folder / ".tellwhy").iterdir())
    for secret in (added["key"], rotated["key"], OWN["upstream_key"]):
        assert secret.encode() not in stored
    (secret_file,) = cli.home.rglob("secret.key")
    assert stat.S_IMODE(secret_file.stat().st_mode) == 0o600

    assert cli("accounts", "remove", name).returncode == 0
    assert cli("accounts", "set", added["id"], "--status", "active").returncode == 2
