"""Start-up mistakes, accounts, and what all commands share."""

import socket

import click
import pytest

from tellwhy_services.cli import main
from tests.support.gateway import SECRET, config, connection
from tests.support.processes import eventually

TOML = config(connection("main", "http://127.0.0.1:1/v1"))


@pytest.mark.parametrize(
    ("toml", "key", "told"),
    [
        (TOML + "[gatway]", "fake-key-0001", "gatway"),
        (TOML, None, "export UPSTREAM_KEY"),
        (TOML, "fake-key\n0001", "cannot be sent"),
        (TOML.replace("127.0.0.1:0", "127.0.0.1:TAKEN", 1), "fake-key-0001", "already in use"),
        (f'redis_url = "fake-key"\n{TOML}', "fake-key-0001", "redis://"),
    ],
    ids=["typo", "no key", "broken key", "port", "redis"],
)
def test_a_mistake_at_start_up_exits_2_with_the_fix(cli, toml, key, told):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (cli.folder / "tellwhy.toml").write_text(toml.replace("TAKEN", str(taken.getsockname()[1])))
        refused = cli("serve", env=key and {"UPSTREAM_KEY": key})
    assert (refused.returncode, told in refused.stderr) == (2, True)
    assert not any(part in refused.stderr for part in ("Traceback", "fake-key"))


def test_an_account_from_its_start_to_its_removal(cli):
    (cli.folder / "tellwhy.toml").write_text(TOML)
    name = "[bold]Ann[/bold]"
    added = cli.json("accounts", "add", name)
    assert cli("accounts", "set", name, "--limit-usd", 5).returncode == 2
    assert cli.json("accounts", "rotate", added["id"])["key"] != added["key"]
    listed = cli("accounts", "list").stdout
    assert (name in listed, added["key"] in listed) == (True, False)
    cli.json("accounts", "remove", name)
    assert cli.json("accounts", "list") == []


def test_a_key_that_cannot_be_decrypted_is_told_at_start_up(serve, cli):
    (cli.folder / "tellwhy.toml").write_text(TOML)
    own = ("--connection", "main", "--upstream-key-env", "UPSTREAM_KEY")
    account = cli.json("accounts", "add", "Ann", *own, env={"TELLWHY_SECRET_KEY": f"not-{SECRET}"})
    gateway = serve()
    assert gateway.chat(account["key"]).headers["x-should-retry"] == "false"
    eventually(
        lambda: any(f"This stops {account['id']}" in line["message"] for line in gateway.log())
    )


def commands(group=main):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield name, command
        if isinstance(command, click.Group):
            yield from commands(command)


def test_every_command_has_help_and_each_that_reports_has_json():
    assert all(command.help for _, command in commands())
    silent = {
        name
        for name, command in commands()
        if not isinstance(command, click.Group) or command.invoke_without_command
        if not any("--json" in parameter.opts for parameter in command.params)
    }
    assert silent == {"demo", "init", "serve", "session-start"}
