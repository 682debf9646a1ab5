"""An upstream key is stored only in a form that the gateway can read."""

import pytest

from tellwhy_services.errors import SetupError
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption
from tellwhy_services.store.accounts import Accounts

OWN = {"upstream_key": "fake-own-upstream-key-0002", "connection": "main"}
SETTINGS = Settings(connections=[{"name": "main", "base_url": "http://127.0.0.1:1/v1"}])
FIRST, SECOND = "fake-first-secret", "fake-second-secret"


@pytest.fixture
def accounts(sqlite_store):
    return Accounts(sqlite_store, SETTINGS)


@pytest.fixture
def become(monkeypatch, tmp_path):
    """Takes on a user's home folder and environment."""

    def become(user, secret="", old_secret=""):
        monkeypatch.setenv("HOME", str(tmp_path / user))
        monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
        monkeypatch.setenv("TELLWHY_SECRET_KEY", secret)
        monkeypatch.setenv("TELLWHY_OLD_SECRET_KEY", old_secret)

    return become


@pytest.mark.parametrize(
    ("gateway", "shell", "told"),
    [
        (("service", FIRST), ("operator",), "from TELLWHY_SECRET_KEY, and this process has none"),
        (("service", FIRST), ("service", SECOND), "this process has another"),
        (("service",), ("operator",), r"from \S+service\S+secret\.key"),
        (("service",), ("operator", FIRST), "restart the gateway with the new one first"),
        (("a-file",), ("operator", FIRST), "The gateway has no secret"),
    ],
)
def test_a_shell_without_the_gateways_secret_is_refused(
    accounts, sqlite_store, become, tmp_path, gateway, shell, told
):
    (tmp_path / "a-file").touch()
    become(*gateway)
    encryption.record_gateway_secrets(sqlite_store)
    become(*shell)
    account, _ = accounts.add(name="Ann")

    with pytest.raises(SetupError, match=told):
        accounts.change("Ann", **OWN)
    with pytest.raises(SetupError, match=told):
        accounts.rotate_secret()

    assert accounts.all() == [account]
    assert not (tmp_path / "operator").exists()


@pytest.mark.parametrize(
    ("gateway", "shell"),
    [
        (("service",), ("service",)),
        (("service",), ("service", FIRST)),
        (("service", FIRST), ("operator", FIRST)),
        (("service", FIRST), ("operator", SECOND, FIRST)),
        (("service", SECOND, FIRST), ("operator", FIRST)),
    ],
)
def test_a_shell_that_shares_a_secret_uses_that_one(accounts, sqlite_store, become, gateway, shell):
    become(*gateway)
    encryption.record_gateway_secrets(sqlite_store)
    become(*shell)

    account, _ = accounts.add(name="Ann", **OWN)

    become(*gateway)
    assert encryption.decrypt(account.sealed_upstream_key) == OWN["upstream_key"]


def test_a_stored_key_tells_which_secret_is_right_until_a_gateway_starts(
    accounts, sqlite_store, become
):
    become("service", FIRST)
    lost, _ = accounts.add(name="Ann", **OWN)
    become("service", SECOND)
    with pytest.raises(SetupError, match="Restore that secret"):
        encryption.decrypt(lost.sealed_upstream_key)
    with pytest.raises(SetupError, match="If it is lost, start the gateway"):
        accounts.change("Ann", **OWN)

    encryption.record_gateway_secrets(sqlite_store)

    repaired = accounts.change("Ann", **OWN)
    assert encryption.decrypt(repaired.sealed_upstream_key) == OWN["upstream_key"]


def test_a_key_file_is_rotated_under_a_running_gateway(accounts, sqlite_store, become):
    become("service")
    encryption.record_gateway_secrets(sqlite_store)
    accounts.add(name="Ann", **OWN)

    assert accounts.rotate_secret() == 1

    accounts.add(name="Bob", **OWN)
    newest, _ = encryption.secret_file().read_text().split()
    become("elsewhere", newest)
    keys = [encryption.decrypt(one.sealed_upstream_key) for one in accounts.all()]
    assert keys == [OWN["upstream_key"]] * 2
