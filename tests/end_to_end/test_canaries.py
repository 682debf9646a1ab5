"""A secret goes in wherever one can. Then every byte that was written or sent is searched."""

import base64
import json
import secrets
from urllib.parse import quote

from tellwhy.testing import Reply, ScriptedUpstream
from tests.support.gateway import config, connection
from tests.support.otlp import span, traces
from tests.support.processes import eventually, free_port

PLACES = ("wrong", "shared", "own", "password", "query", "prompt", "received", "chained", "hook")
PLACES += ("completion", "tool")
# Run before the server's own code: a route that crashes, and in one test no scrubbing at all.
CRASH = """
import os
from tellwhy_services.gateway.proxy import Proxy
real = Proxy.serve
def crashing(self, admitted, *rest):
    if admitted.request.model == "crash":
        raise RuntimeError("lookup failed") from KeyError(os.environ["CHAINED"])
    return real(self, admitted, *rest)
Proxy.serve = crashing
"""
NO_SCRUBBER = """
from tellwhy._scrubbing import text
text._mark = lambda text, found: text
"""


def leaks(serve, cli, upstream, start_up):
    canary = {place: secrets.token_hex(12) for place in PLACES}
    canary |= {place: f"sk-or-v1-{secrets.token_hex(32)}" for place in ("received", "chained")}
    (cli.folder / "hooks").mkdir()
    (cli.folder / "hooks/sitecustomize.py").write_text(start_up)
    closed = f"http://user:{canary['password']}@127.0.0.1:{free_port()}/v1?key={canary['query']}"
    with ScriptedUpstream() as outside:
        outside.script(Reply(200))
        connections = connection("closed", closed, 'models = ["closed"]') + connection(
            "main", upstream.url, 'models = ["[!c]*", "crash"]'
        )
        sink = f'[[analytics.sinks]]\ntype = "webhook"\nurl = "{outside.url}"\nsecret_env = "HOOK"'
        env = {
            "UPSTREAM_KEY": canary["shared"],
            "CHAINED": canary["chained"],
            "HOOK": canary["hook"],
        }
        env |= {"PYTHONPATH": "hooks", "OTEL_EXPORTER_OTLP_ENDPOINT": outside.url}
        gateway = serve(config(connections, rest=sink), env=env)
        canary["right"] = own = gateway.add_account(upstream_key=canary["own"], connection="main")[
            1
        ]
        seen = drive(gateway, upstream, canary, own, gateway.add_account()[1])
        eventually(lambda: any("webhook-id" in request.headers for request in outside.requests))
        for failure in cli.json("failures"):
            for page in ("requests", "api/requests"):
                seen.append(
                    gateway.http.get(f"{gateway.inspector_url}/{page}/{failure['request_id']}").text
                )
        seen += [
            cli(name, "--json").stdout for name in ("failures", "connections", "events", "sinks")
        ]
        assert gateway.stop() == 0
        assert any(request.path.endswith("/traces") for request in outside.requests)
        sent = [request.body + str(request.headers).encode() for request in outside.requests]
    written = [
        path.read_bytes()
        for path in cli.folder.rglob("*")
        if path.is_file() and path.suffix != ".toml"
    ]
    everything = b"".join([*sent, *written, *map(str.encode, seen)])
    return {
        place
        for place, secret in canary.items()
        if any(form in everything for form in forms(secret))
    }


def forms(secret):
    return [secret[-16:].encode(), base64.b64encode(secret.encode())[:-4]]


def drive(gateway, upstream, canary, own, shared):
    def echo(status, wrap=None):
        def reply(request):
            encoded = base64.b64encode(request.key.encode()).decode()
            escaped = quote(request.headers["authorization"])
            said = f"Key limit exceeded: {request.key} {encoded} {escaped}"
            error = Reply.error(status, f"{said} for '{prompt}'", {"x-request-id": request.key})
            return wrap(error) if wrap else error

        return reply

    def late(error):
        return Reply.stream(Reply.chunk("Hi"), f"data: {error.body}\n\n")

    class Garbled(bytes):
        """Sent under too short a size, so that its rest stands where the next size should."""

        def __len__(self):
            return 2

    said = f"Your diary says {canary['completion']} today"
    tool = f"Looks up the balance of {canary['tool']} for the user"
    for reply, stream in [
        (Reply(200, said, {"content-type": "text/plain"}), False),
        (Reply(200, [Garbled(f'{{"\r\n{said}'.encode())]), False),
        (Reply.stream(Reply.chunk("Hi"), 0.1, Garbled(f"da\r\n{said}".encode())), True),
        (Reply.json(400, {"error": {"message": "Invalid value.", "code": tool}}), False),
        (Reply.json(400, {"error": {"message": "No.", "type": canary["tool"]}}), False),
        (Reply.error(400, f"Invalid schema for the function described as '{tool}'"), False),
    ]:
        upstream.script(reply)
        tools = [{"type": "function", "function": {"name": "f", "description": tool}}]
        assert '"request_id"' in gateway.chat(own, stream=stream, tools=tools).text
    upstream.script()

    prompt = f"my diary says {canary['prompt']}"
    asked = {"messages": [{"role": "user", "content": prompt}]}
    responses = [
        gateway.chat(key, {"x-request-id": key}, model=key) for key in (canary["wrong"], own)
    ]
    responses += [gateway.chat(shared, model=model) for model in ("closed", "crash")]
    for key, reply in [
        (own, echo(403)),
        (own, echo(400)),
        (own, echo(500, late)),
        (shared, echo(401)),
    ]:
        upstream.script(reply)
        responses.append(gateway.chat(key, stream=True, **asked))
    assert [one.status_code for one in responses] == [401, 200, 503, 503, 402, 402, 200, 503]
    request_id = responses[-1].headers["x-request-id"]
    attributes = {"url.full": f"https://a.example/?k={canary['received']}", "gen_ai.prompt": prompt}
    received = traces(span(canary["received"], request_id, **attributes))
    assert gateway.http.post(f"{gateway.inspector_url}/v1/traces", json=received).is_success
    direct = {"TELLWHY_BASE_URL": upstream.url, "TELLWHY_API_KEY": canary["own"]}
    worker = gateway.cli("worker", "ask", prompt, "--model", "m", env=direct)
    gateway.explain(request_id)
    return [
        worker.stdout,
        worker.stderr,
        *(one.text + json.dumps(dict(one.headers)) for one in responses),
    ]


def test_no_canary_gets_out(serve, cli, upstream):
    assert leaks(serve, cli, upstream, CRASH) == set()


def test_without_the_scrubber_they_do(serve, cli, upstream):
    expected = {"wrong", "right", "shared", "own", "received", "chained"}
    assert leaks(serve, cli, upstream, CRASH + NO_SCRUBBER) >= expected
