import re

import pytest

from tellwhy_services.errors import SetupError
from tellwhy_services.keys import key_from_env
from tellwhy_services.settings import load_settings

CONNECTION = '[[connections]]\nname = "a"\nbase_url = "http://127.0.0.1:1/v1"\n'
PAGER = '[[analytics.sinks]]\ntype = "pagerduty"\nsecret_env = "PAGER"\n'


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "tellwhy.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path)

    return load


@pytest.mark.parametrize(
    ("toml", "told"),
    [
        ("[gateway]\nrate_limt = 1", "gateway.rate_limt: no such key. Did you mean rate_limit?"),
        ('[gateway]\nrate_limit = "fast"', "gateway.rate_limit: write a count above zero and"),
        ('[gateway]\nlisten = "8787"', 'gateway.listen: write a host and a port, like "127'),
        ("[gateway]\ntimeout_s = -1", "gateway.timeout_s: it should be greater than 0"),
        ('[gateway]\ndata_dir = "x"', "gateway.data_dir: no such key. It belongs at the top"),
        ('[connections]\nname = "a"', "Write [[connections]], with double brackets"),
        ('[[connections]]\nname = "a"', "connections[0].base_url: it is missing"),
        (CONNECTION.replace("http://", ""), "connections[0].base_url: write a whole URL"),
        (CONNECTION.replace("/v1", "/v1/chat/completions"), "leave out the route"),
        (CONNECTION + 'models = "gpt"', "connections[0].models: it must be a list"),
        (CONNECTION * 2, 'connections: two are named "a"'),
        ('[catalogue.key_invalid]\naction = "See https://else.example"', "not one of the product"),
        ('[catalogue.key_invalide]\naction = "x"', "Use one of: key_invalid"),
        (PAGER + 'faults = ["operator"]\nevents = ["incident_opened"]', "add incident_updated"),
        ("data_dir = \u201cx\u201d", "is not valid TOML"),
        ('data_dir = "x"'.encode("utf-16"), "is not UTF-8"),
        ("[alerts]\n[alerts]", "merge this one into the earlier one"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_mistake_is_reported_with_its_key_and_the_fix(load, toml, told):
    with pytest.raises(SetupError, match=re.escape(told)):
        load(toml)


@pytest.mark.parametrize("key", ["api_key", "api_key_env"])
def test_a_secret_in_the_file_is_refused_without_being_quoted(load, key):
    with pytest.raises(SetupError, match="environment") as raised:
        load(f'{CONNECTION}{key} = "fake-pasted-secret"')

    assert "pasted" not in str(raised.value)


def test_a_file_as_windows_saves_it_reads_the_same(load):
    assert load(CONNECTION.replace("\n", "\r\n").encode("utf-8-sig")) == load(CONNECTION)


def test_a_file_with_only_the_linters_section_is_valid(load):
    assert load('[lint]\nselect = ["TW001"]').connections == ()


def test_paths_start_from_the_config_files_folder(load, tmp_path):
    settings = load('data_dir = "data"')

    assert settings.resolve(settings.data_dir) == tmp_path / "data"


def test_a_key_is_trimmed(monkeypatch):
    monkeypatch.setenv("A_KEY", " fake-padded-key\r\n")

    assert key_from_env("A_KEY") == "fake-padded-key"


@pytest.mark.parametrize("key", ["fake-first\nsecond", "fake-first second", "fake-first\u200b"])
def test_a_key_that_cannot_be_sent_is_refused_without_being_quoted(monkeypatch, key):
    monkeypatch.setenv("A_KEY", key)

    with pytest.raises(SetupError, match=r"A_KEY.*cannot be sent") as raised:
        key_from_env("A_KEY")
    assert "fake-first" not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "connections"),
    [
        ("--base-url http://127.0.0.1:1/v1 --api-key-env A_KEY", [("A_KEY", False, False)]),
        ("--in-front-of http://127.0.0.1:1/", [(None, True, True)]),
        ("--only inspector", []),
    ],
)
def test_init_writes_a_config_whose_examples_are_valid_too(cli, load, flags, connections):
    assert cli("init", *flags.split()).returncode == 0

    text = (cli.folder / "tellwhy.toml").read_text()
    written = load(text)
    assert [(c.api_key_env, c.forward_keys, c.router) for c in written.connections] == connections
    assert all(one.base_url == "http://127.0.0.1:1/v1" for one in written.connections)
    assert written.gateway.quote_request_errors is bool(connections)
    everything = load(re.sub(r"(?m)^# (?=\[|\w+ = )", "", text))
    assert (everything.product.name, len(everything.analytics.sinks)) == ("Acme Inference", 1)


def test_init_replaces_nothing_and_writes_nothing_wrong(cli):
    assert "--base-url: write a whole URL" in cli("init", "--base-url", "localhost").stderr
    (cli.folder / "tellwhy.toml").open("x").close()

    result = cli("init")

    assert (result.returncode, (cli.folder / "tellwhy.toml").read_text()) == (2, "")
