"""Real SDKs under real instrumentations, exporting to a real inspector."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tellwhy.testing import ScriptedUpstream
from tellwhy_services.store.opening import open_sqlite
from tests.services.ingest import provider
from tests.services.ingest.conftest import Inspector
from tests.support.gateway import Served, config
from tests.support.processes import Cli

PROGRAMS = Path(__file__).parent / "programs"
NODE_PACKAGES = Path(__file__).parents[3] / "docs" / "examples" / "node"
HAS_NODE = shutil.which("node") and (NODE_PACKAGES / "node_modules" / "ai").is_dir()
PYTHON = ["openllmetry", "openinference", "opentelemetry", "langfuse", "stacked", "httpx"]
AI = pytest.param("ai", marks=pytest.mark.skipif(not HAS_NODE, reason="needs `npm install`"))
WITH_MODELS = [*PYTHON[:-1], AI]
OUR_BILL = ("upstream_unavailable", "quota", "operator", True)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The records by their accounts, and every byte of the store."""
    cli = Cli(tmp_path_factory.mktemp("shop"))
    (cli.folder / "tellwhy.toml").write_text(config(""))
    inspector = Served(cli, "--only", "inspector")
    try:
        with ScriptedUpstream() as upstream:
            upstream.script(provider.answer)
            env = cli.env | {
                "PROVIDER_URL": upstream.url,
                "PROMPT": provider.PROMPT,
                "OTEL_EXPORTER_OTLP_ENDPOINT": inspector.inspector_url,
                "OTEL_EXPORTER_OTLP_TIMEOUT": "60000",
            }
            run = {"env": env, "check": True, "capture_output": True}
            subprocess.run([sys.executable, PROGRAMS / "shop.py", *PYTHON], **run)
            if HAS_NODE:
                source = (PROGRAMS / "shop.mjs").read_bytes()
                subprocess.run(
                    ["node", "--input-type=module"], input=source, cwd=NODE_PACKAGES, **run
                )
    finally:
        inspector.stop()
    folder = cli.folder / ".tellwhy"
    with open_sqlite(folder / "tellwhy.db") as store:
        records = Inspector(store).records()
    named = {record.account_id: record for record in records if record.account_id}
    # With no span above them, Langfuse's and another's spans of one call are two traces.
    assert len(named) + 1 == sum(bool(record.account_id) for record in records)
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    return SimpleNamespace(records=named, stored=stored)


def verdict(record):
    return record.code, record.cause, record.fault, record.lasting


@pytest.mark.parametrize("name", WITH_MODELS)
def test_a_success_has_all_that_its_span_tells(shop, name):
    for case in ("served", "streamed"):
        record = shop.records[f"{name}/{case}"]
        (call,) = record.calls
        assert (record.code, record.inference, record.operation) == (None, True, "chat")
        assert (call.outcome, call.model) == ("served", "good")
        assert (record.input_tokens, record.output_tokens) == (11, 3)
        has_host = name in ("openllmetry", "openinference", "stacked")
        assert record.connection == ("127.0.0.1" if has_host else "openai")
    if name != "opentelemetry":
        assert call.stream
        assert 0.04 < call.first_output_s <= call.duration_s


@pytest.mark.parametrize("name", WITH_MODELS)
def test_a_failed_call_fails_its_work_whatever_status_went_out(shop, name):
    statuses = {"wrapped": 502, "in a stream": 200, "after an embedding": 200}
    if name != "ai":
        statuses |= {"background": 200, "consumer": None}
    if name != "opentelemetry":
        statuses["only a call"] = None
    for case, status in statuses.items():
        record = shop.records[f"{name}/{case}"]
        assert (verdict(record), record.status, record.model) == (OUR_BILL, status, "broke"), case
        assert record.upstream_status == (None if name == "ai" else 429)
    operations = [call.operation for call in shop.records[f"{name}/after an embedding"].calls]
    assert operations == ["embeddings", "chat"]


@pytest.mark.parametrize("name", ["openinference", "opentelemetry", AI])
def test_a_stream_that_breaks_after_its_first_token_fails(shop, name):
    record = shop.records[f"{name}/late in a stream"]
    assert (record.code, record.status) == ("upstream_unavailable", 200)
    assert record.cause == ("outage" if name == "ai" else "quota")


@pytest.mark.parametrize("name", [*PYTHON, AI])
def test_a_call_that_was_made_up_for_fails_nothing_and_still_counts(shop, name):
    record = shop.records[f"{name}/fallback"]
    models = (None, None) if name == "httpx" else ("broke", "good")
    assert record.code is None
    assert [(one.outcome, one.model) for one in record.calls] == [
        ("failed", models[0]),
        ("served", models[1]),
    ]
    retried = shop.records[f"{name}/retried"]
    sees_attempts = name in ("httpx", "stacked", "ai")
    assert [one.outcome for one in retried.calls] == ["failed"] * sees_attempts + ["served"]


@pytest.mark.parametrize("name", [*PYTHON, AI])
def test_a_bare_404_is_a_wrong_path(shop, name):
    record = shop.records[f"{name}/bare 404"]
    assert (record.reason, record.fault, record.status) == ("wrong_path", "operator", 502)


@pytest.mark.parametrize("name", PYTHON)
def test_the_services_own_errors_are_not_read_as_a_providers(shop, name):
    assert f"{name}/admin" not in shop.records
    for case in ("type error", "permission error"):
        record = shop.records[f"{name}/{case}"]
        assert (record.reason, record.fault, record.calls[0].outcome) == (
            "crash",
            "operator",
            "served",
        )


def test_no_prompt_or_completion_is_stored_even_if_an_error_quotes_it(shop):
    assert shop.records["openllmetry/quoted"].code == "bad_request"
    assert b"Invalid value" in shop.stored
    assert [word for word in provider.CANARIES if word in shop.stored] == []
