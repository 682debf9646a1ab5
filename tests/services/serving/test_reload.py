"""SIGHUP."""

import signal
from threading import Event

import httpx2
import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tests.services.serving.test_processes import workers_of
from tests.support.gateway import CHAT, config, connection
from tests.support.processes import eventually

RULE = """
[[diagnosis.rules]]
name = "empty-jar"
reason = "key_cap"
codes = ["E4711"]
"""
WORDS = '[catalogue.key_invalid]\naction = "Ask Zoe for a key."\n'
SINK = '[[analytics.sinks]]\ntype = "jsonl"\npath = "events.jsonl"\n'
ALERTS = '[alerts]\ndark_after = "1s"\n'


def reload(served, toml):
    """Gives the log lines about it."""

    def news():
        lines = [one["message"] for one in served.log()[seen:] if "request_id" not in one]
        return any("reloaded" in line for line in lines) and "\n".join(lines)

    seen = len(served.log())
    (served.cli.folder / "tellwhy.toml").write_text(toml)
    served.process.send_signal(signal.SIGHUP)
    return eventually(news, 60)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reload_reaches_every_worker_and_cuts_no_stream(serve, cli, upstream, workers):
    served = serve(None, "--workers", workers)
    served.http = httpx2.Client(trust_env=False, timeout=60, headers={"connection": "close"})
    key, may_end = served.add_account()[1], Event()
    capped = served.add_account(upstream_key="fake-own-key-0002", connection="main")[1]
    processes = workers_of(served, workers) if workers > 1 else []

    def events():
        yield Reply.chunk("Before")
        assert may_end.wait(120)
        yield from (Reply.chunk("After", "stop"), "data: [DONE]\n\n")

    upstream.script(Reply(200, events(), {"content-type": "text/event-stream"}))
    url, headers = f"{served.url}/v1/chat/completions", {"authorization": f"Bearer {key}"}
    with (
        ScriptedUpstream() as moved,
        served.http.stream("POST", url, json=CHAT | {"stream": True}, headers=headers) as stream,
    ):
        moved.script(Reply.json(400, {"error": {"code": "E4711"}}), key="fake-own-key-0002")
        rest = RULE + WORDS + SINK + ALERTS
        new = config(connection("main", moved.url), gateway='rate_limit = "4/hour"', rest=rest)

        for broken, told in [
            (new + "[alerts", "not valid TOML"),
            (new.replace("rate_limit", "rate_limits"), "Did you mean rate_limit?"),
            (new.replace("UPSTREAM_KEY", "UNSET_KEY"), "UNSET_KEY is not set"),
        ]:
            said = reload(served, broken)
            assert (told in said, "nothing has changed" in said) == (True, True)
        assert "Zoe" not in served.chat("tw_wrong").text

        said = reload(served, new.replace('"4/hour"', '"4/hour"\nmax_requests = 1'))
        assert "until a restart: gateway.max_requests." in said
        may_end.set()
        assert "After" in stream.read().decode()

        # With the others suspended, each worker must answer in its turn.
        for asleep in processes:
            asleep.suspend()
            assert "Zoe" in served.chat("tw_wrong").text
            asleep.resume()
        assert [served.chat(key).status_code for _ in range(5)] == [200] * 4 + [429]
        assert served.chat(capped).json()["error"]["code"] == "allowance_exhausted"
        assert len(upstream.requests) == 1

    sink = cli.folder / "events.jsonl"
    eventually(lambda: sink.exists() and "account_dark" in sink.read_text(), 60)
    assert served.stop() == 0
