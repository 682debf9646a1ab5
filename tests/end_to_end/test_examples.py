"""The manual's examples, run as its reader would run them."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import openai
import pytest

from tellwhy.testing import Reply
from tests.support.gateway import CHAT, config
from tests.support.processes import eventually

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def uvicorn(cli):
    with ExitStack() as stack:

        def start(app, **env):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [sys.executable, "-B", "-m", "uvicorn", app, "--fd", str(listener.fileno())]
            process = subprocess.Popen(
                command,
                cwd=DOCS / "examples",
                env=cli.env | env,
                pass_fds=[listener.fileno()],
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return f"http://127.0.0.1:{listener.getsockname()[1]}", process

        yield start


def test_two_services_give_one_trace_with_one_request_id(serve, uvicorn):
    inspector = serve(None, "--only", "inspector")
    export = {"OTEL_EXPORTER_OTLP_ENDPOINT": inspector.inspector_url}
    stock_url, stock = uvicorn("two_services:stock", OTEL_SERVICE_NAME="stock", **export)
    shop_url, shop = uvicorn("two_services:shop", STOCK_URL=stock_url, **export)

    response = httpx2.get(f"{shop_url}/order?count=9", trust_env=False, timeout=60)
    for process in (shop, stock):
        process.terminate()
        process.wait()

    request_id = response.headers["x-request-id"]
    assert response.json()["error"] == {
        "code": "bad_request",
        "message": "Only 3 are left.",
        "action": "Order fewer.",
        "request_id": request_id,
    }
    story = inspector.explain(request_id)
    assert (story["verdict_from"], story["code"]) == ("spans", "bad_request")
    assert [span["service"] for span in story["spans"] if span["kind"] == "server"] == [
        "shop",
        "stock",
    ]
    assert [span["depth"] for span in story["spans"]].count(0) == 1
    assert {(span["trace_id"], span["request_id"]) for span in story["spans"]} == {
        (story["trace_id"], request_id)
    }


def test_the_webhook_consumer_takes_our_signature_only(cli, uvicorn):
    secret = {"TELLWHY_WEBHOOK_SECRET": "whsec_" + "QUJD" * 8}
    url, consumer = uvicorn("webhook_consumer:app", **secret)
    sink = f'type = "webhook"\nurl = "{url}/hooks/tellwhy"\nsecret_env = "TELLWHY_WEBHOOK_SECRET"'
    (cli.folder / "tellwhy.toml").write_text(f"[[analytics.sinks]]\n{sink}")
    eventually(lambda: cli("sinks", "test", env=secret).returncode == 0)
    assert consumer.stdout.readline().startswith("sink_test")
    assert (
        cli("sinks", "test", env={"TELLWHY_WEBHOOK_SECRET": "whsec_" + "WFla" * 8}).returncode == 1
    )


def test_the_library_guides_code_runs(cli):
    blocks = blocks_of("library.md", "python")
    (cli.folder / "test_guide.py").write_text("\n".join(blocks))
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=cli.folder,
        env=cli.env,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)


def test_the_tutorial_and_the_workers_example_run(serve, cli, upstream):
    def run(*command):
        env = cli.env | {"PATH": f"{Path(sys.executable).parent}:{cli.env['PATH']}"}
        return subprocess.run(command, cwd=cli.folder, env=env, capture_output=True, text=True)

    set_up, call, break_it, *_, find_the_cause = blocks_of("tutorial.md", "sh")
    set_up = set_up.replace("http://127.0.0.1:8080/v1", upstream.url).removesuffix(
        "tellwhy serve\n"
    )
    made = run("sh", "-ec", set_up)
    assert made.returncode == 0, made.stdout + made.stderr
    config = cli.folder / "tellwhy.toml"
    gateway = serve(
        re.sub(":(8787|4318)", ":0", config.read_text()), env={"UPSTREAM_API_KEY": "a-key-0001"}
    )
    key = re.search(r"tw_\S+", made.stdout)[0]
    call = call.replace("http://127.0.0.1:8787", gateway.url).replace("the-key", key)
    (cli.folder / "example.py").write_text(*blocks_of("worker.md", "python"))

    said = run("sh", "-c", f"{call}\npython example.py\n{break_it}\ntellwhy health").stdout
    assert said.startswith("Hello there.\nStarting.\nHello there.\n")
    assert "Latest error: Your subscription is past due" in said
    eventually(lambda: "subscription_inactive" in run("sh", "-c", find_the_cause).stdout)


def test_a_gateway_of_ones_own_gives_the_same_sentence_event_and_alert(serve, uvicorn, upstream):
    sink = '[alerts]\ndark_after = "0"\n[[analytics.sinks]]\ntype = "jsonl"\npath = "events.jsonl"'
    inspector = serve(config("", rest=sink), "--only", "inspector")
    export = {"OTEL_EXPORTER_OTLP_ENDPOINT": inspector.inspector_url}
    url, _ = uvicorn("small_gateway:app", PROVIDER_URL=upstream.url, **export)
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="ann-example-key")
    cap = f"data: {Reply.capped_key().body}\n\n"
    upstream.script(
        Reply.streamed_completion(), Reply.stream(Reply.chunk("Hi"), cap), Reply.capped_key()
    )

    assert len(list(sdk.chat.completions.create(**CHAT, stream=True))) == 3
    for stream in (True, False):
        with pytest.raises(
            openai.APIError, match=r"You have used your \$30 Acme allowance"
        ) as raised:
            list(sdk.chat.completions.create(**CHAT, stream=stream))

    def delivered():
        path = inspector.cli.folder / "events.jsonl"
        events = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        return len(events) >= 3 and sorted((one["event"], one["account_id"]) for one in events)

    capped = ("pro_inference_cap_exhausted", "customer-17")
    assert eventually(delivered) == [("account_dark", "customer-17"), capped, capped]
    story = inspector.explain(raised.value.request_id)
    assert (story["cause"], story["sentence"] in str(raised.value)) == ("quota", True)
