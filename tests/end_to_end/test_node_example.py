"""The manual's TypeScript service, with no gateway of ours anywhere."""

import json
import shutil
import subprocess
import uuid
from pathlib import Path

import httpx2
import jsonschema
import pytest

import tellwhy
from tellwhy._internal import PROTOCOLS
from tellwhy.testing import Reply, ScriptedUpstream
from tests.support.gateway import CHAT, config
from tests.support.processes import eventually, free_port

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples" / "node"
SCHEMA = json.loads((DOCS / "envelope.schema.json").read_text(encoding="utf-8"))


def refusal(code, **more):
    response = tellwhy.error_response(tellwhy.Failure(code, **more))
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return Reply(response.status_code, bytes(response.body), headers)


def test_the_schema_describes_the_envelope_of_every_code_and_protocol():
    validator = jsonschema.Draft202012Validator(SCHEMA)
    validator.check_schema(SCHEMA)
    fields = SCHEMA["properties"]["error"]["properties"]
    assert fields["code"]["enum"] == list(tellwhy.Code)
    for code in tellwhy.Code:
        failure = tellwhy.Failure(code, url="https://acme.example", request_id=str(uuid.uuid4()))
        envelope = failure.envelope()
        for body in (envelope, *(one.error_body(envelope, failure) for one in PROTOCOLS.values())):
            validator.validate(body)
            assert body.keys() <= SCHEMA["properties"].keys()
            assert body["error"].keys() <= fields.keys()
    validator.validate(json.loads(tellwhy.error_response("bad_request", "No action.").body))
    assert not validator.is_valid({"error": {"message": "Quota.", "code": "insufficient_quota"}})


@pytest.mark.skipif(
    not (shutil.which("node") and (EXAMPLE / "node_modules").is_dir()),
    reason="needs Node, and `npm install` in docs/examples/node",
)
def test_a_capped_customer_of_the_node_example_is_announced(serve, cli, upstream):
    cli.env["HOOK"] = "whsec_" + "QUJD" * 8
    with ScriptedUpstream() as webhook, httpx2.Client(trust_env=False, timeout=60) as http:
        webhook.script(Reply(204))
        sink = f'[[analytics.sinks]]\ntype = "webhook"\nurl = "{webhook.url}"\nsecret_env = "HOOK"'
        rest = f'[alerts]\ndark_after = "0s"\n{sink}'
        inspector = serve(config("", rest=rest), "--only", "inspector")
        port = free_port()
        env = {
            "PORT": str(port),
            "GATEWAY_URL": upstream.url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": inspector.inspector_url,
        }

        def ask(account, *replies):
            upstream.requests.clear()
            upstream.script(*replies)
            url, headers = f"http://127.0.0.1:{port}/chat", {"x-account-id": account}
            return http.post(url, json=CHAT, headers=headers), len(upstream.requests)

        command = ["node", "--import", "tsx", "relay.ts"]
        with subprocess.Popen(
            command, cwd=EXAMPLE, env=cli.env | env, stdout=subprocess.PIPE, text=True
        ) as node:
            try:
                assert node.stdout.readline() == "Listening.\n"
                answers = [
                    ask("bob", refusal("upstream_unavailable", should_retry=False)),
                    ask("bob", refusal("upstream_unavailable"), Reply(200, '{"choices": []}')),
                    ask("cy", Reply.capped_key()),
                    ask("ann", refusal("allowance_exhausted")),
                ]
            finally:
                node.terminate()
        eventually(lambda: len(webhook.requests) >= 4, 60)

    outcomes = [(one.status_code, calls) for one, calls in answers]
    assert outcomes == [(503, 1), (200, 2), (403, 1), (402, 1)]
    capped = tellwhy.failure_from_response(402, answers[-1][0].content)
    events = [json.loads(request.body) for request in webhook.requests]
    assert sorted((one["event"], one["account_id"]) for one in events) == [
        (name, account)
        for name in ("account_dark", "pro_inference_cap_exhausted")
        for account in ("ann", "cy")
    ]
    assert {one["request_id"] for one in events if one["account_id"] == "ann"} == {
        capped.request_id
    }
    story = inspector.http.get(f"{inspector.inspector_url}/api/requests/{capped.request_id}").json()
    assert (story["service"], story["sentence"]) == ("relay", capped.sentence)
