"""One bad day on a real server, played through public surfaces only.

The tests play it on today's code. `record.py` played it on each release to make the fixtures.
"""

import contextlib
import json
import subprocess
from importlib.metadata import entry_points

import httpx2
from click.testing import CliRunner

from tellwhy.testing import Reply
from tests.support.processes import eventually, free_port

SECRET = "the-secret-of-the-release-fixtures"
ADMIN_TOKEN = "admin-token-of-the-release-fixtures"
OWN_KEY = "fake-own-upstream-key-0001"
ENV = {
    "TELLWHY_SECRET_KEY": SECRET,
    "TELLWHY_ADMIN_TOKEN": ADMIN_TOKEN,
    "SHARED_KEY": "fake-shared-upstream-key-0002",
    "OWN_KEY": OWN_KEY,
}
# The fixtures grow older, and must be neither swept away nor out of a query's range.
FOR_EVER = "36500d"
CONFIG = """
{store}
[product]
name = "Acme"
dashboard_url = "https://acme.example/dashboard"
support_url = "https://acme.example/support"

[gateway]
listen = "127.0.0.1:{gateway_port}"
grace_s = 1

[inspector]
listen = "127.0.0.1:{inspector_port}"

[[connections]]
name = "main"
base_url = "{upstream_url}"
api_key_env = "SHARED_KEY"
models = ["small"]

[[connections]]
name = "spare"
base_url = "{upstream_url}"
api_key_env = "SHARED_KEY"
models = ["large"]

[alerts]
dark_after = "1s"

[retention]
successes = "{for_ever}"
failures = "{for_ever}"
events = "{for_ever}"

[[analytics.sinks]]
name = "file"
type = "jsonl"
path = "events.jsonl"
"""
JOBS = {"good": "Hello", "bad": "A very long prompt"}
SOURCE = """from fastapi import HTTPException


def relay():
    raise HTTPException(status_code=502)
"""


def root_command():
    (script,) = entry_points(group="console_scripts", name="tellwhy")
    return script.load()


class Deployment:
    """A folder with a config, and the ways in which an operator reaches what runs from it."""

    def __init__(self, cli, upstream, store=""):
        self.cli, self.upstream, self.folder = cli, upstream, cli.folder
        cli.env |= ENV
        gateway_port, inspector_port = free_port(), free_port()
        self.gateway_url = f"http://127.0.0.1:{gateway_port}"
        self.inspector_url = f"http://127.0.0.1:{inspector_port}"
        (self.folder / "tellwhy.toml").write_text(
            CONFIG.format(
                store=store,
                gateway_port=gateway_port,
                inspector_port=inspector_port,
                upstream_url=upstream.url,
                for_ever=FOR_EVER,
            )
        )

    def run(self, *args):
        """Runs in this process, because starting one costs a second."""
        with contextlib.chdir(self.folder):
            words = list(map(str, args))
            result = CliRunner().invoke(root_command(), words, env=ENV, catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
        return result.stdout

    def json(self, *args):
        return json.loads(self.run(*args, "--json"))

    def events(self):
        return [json.loads(line) for line in self.run("events", "--json").splitlines()]

    @contextlib.contextmanager
    def serving(self):
        with (self.folder / "serve.log").open("w") as log, httpx2.Client(trust_env=False) as http:
            self.http = http
            server = self.cli.start("serve", stdout=subprocess.DEVNULL, stderr=log)
            try:
                eventually(lambda: server.poll() is not None or self._is_ready(), 90)
                assert server.poll() is None, (self.folder / "serve.log").read_text()
                yield self
            finally:
                server.terminate()
                server.wait(60)

    def _is_ready(self):
        with contextlib.suppress(httpx2.TransportError):
            ready = self.http.get(f"{self.gateway_url}/readyz").is_success
            return ready and self.inspector("GET", "/healthz").is_success

    def inspector(self, method, path, **options):
        headers = {"authorization": f"Bearer {ADMIN_TOKEN}"}
        return self.http.request(
            method, self.inspector_url + path, headers=headers, timeout=60, **options
        )

    def gateway(self, method, path, key, body=None):
        headers = {"authorization": f"Bearer {key}", "x-request-id": "callers-own-id"}
        return self.http.request(
            method, self.gateway_url + path, headers=headers, json=body, timeout=60
        )

    def chat(self, key, model="small", **extra):
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], **extra}
        return self.gateway("POST", "/v1/chat/completions", key, body)

    def worker(self, key, *args):
        env = {
            "TELLWHY_BASE_URL": f"{self.gateway_url}/v1",
            "TELLWHY_API_KEY": key,
            "TELLWHY_MODEL": "small",
            "TELLWHY_HOME": str(self.folder / "worker"),
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.inspector_url,
        }
        return self.cli("worker", *args, "--json", env=env)


def write_jobs(path, prompts):
    jobs = [
        {
            "custom_id": custom_id,
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"model": "small", "messages": [{"role": "user", "content": prompt}]},
        }
        for custom_id, prompt in prompts.items()
    ]
    path.write_text("".join(f"{json.dumps(job)}\n" for job in jobs))


def play(site):
    """Gives each JSON document that the day's actions produced, by the name of its surface."""
    own = ("--connection", "main", "--upstream-key-env", "OWN_KEY", "--limit-usd", 30)
    capped = site.json("accounts", "add", "Capped Ltd", *own)
    well = site.json("accounts", "add", "Zoë", "--status", "trialing")
    unpaid = site.json("accounts", "add", "Unpaid", "--status", "past_due")
    gone = site.json("accounts", "add", "Gone")
    site.json("accounts", "rotate", gone["id"])
    site.json("accounts", "remove", "Gone")
    seen = {"accounts add": [capped, well, unpaid]}

    site.upstream.script(Reply.capped_key(), key=OWN_KEY)
    site.upstream.script(Reply.dead_key())
    refused = [site.chat(well["key"], "large"), site.chat(unpaid["key"]), site.chat("not-a-key")]
    seen["envelope"] = [response.json() for response in refused]

    site.upstream.script(
        lambda request: (
            Reply.context_too_long()
            if JOBS["bad"].encode() in request.body
            else Reply.json(200, COMPLETION, {"x-request-id": "upstreams-own-id"})
        )
    )
    write_jobs(site.folder / "jobs.jsonl", JOBS)
    site.worker(well["key"], "run", "jobs.jsonl", "--out", "results.jsonl")
    seen["results file"] = read_lines(site.folder / "results.jsonl")
    asked = site.worker(capped["key"], "ask", "Hi")
    seen["worker ask"] = json.loads(asked.stdout)
    served = site.chat(well["key"])

    seen["request ids"] = {
        "capped": seen["worker ask"]["error"]["request_id"],
        "dead key": refused[0].headers["x-request-id"],
        "served": served.headers["x-request-id"],
    }
    alerts = {("account_dark", capped["id"]), ("account_dark", unpaid["id"])}
    delivered = site.folder / "events.jsonl"
    eventually(lambda: alerts <= {(e["event"], e["account_id"]) for e in read_lines(delivered)})
    last = seen["request ids"]["served"]
    eventually(lambda: site.inspector("GET", f"/api/requests/{last}").is_success)
    return seen


COMPLETION = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "model": "small",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5},
}


def read_lines(path):
    """The whole lines of a file that may still be written."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


FOREIGN_TRACE = {
    "resourceSpans": [
        {
            "scopeSpans": [
                {
                    "spans": [
                        {
                            "traceId": "ab" * 16,
                            "spanId": "cd" * 8,
                            "name": "render",
                            "kind": 1,
                            "startTimeUnixNano": "1700000000000000000",
                            "endTimeUnixNano": "1700000001000000000",
                        }
                    ]
                }
            ]
        }
    ]
}
