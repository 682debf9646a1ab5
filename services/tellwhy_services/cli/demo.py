"""The story that `tellwhy demo` tells. Every quoted line comes from the run."""

import contextlib
import json
import os
import secrets
import signal
import time
from typing import Any

import click
import httpx2

from tellwhy import Failure
from tellwhy.testing import Reply
from tellwhy_services.cli import output
from tellwhy_services.cli.explain import print_span_tree
from tellwhy_services.cli.output import BAD, GOOD, text
from tellwhy_services.demo.day import Day
from tellwhy_services.demo.stage import (
    CONNECTION,
    MISROUTED_MODEL,
    MODEL,
    Stage,
    log_lines,
    serving,
    set_stage,
    wait_for,
)
from tellwhy_services.errors import SetupError
from tellwhy_services.queries.search import explain
from tellwhy_services.queries.views import Story
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.rows import SERVICE


@click.command()
@click.option(
    "--serve", is_flag=True, help="Then keep the inspector open on a made-up day with an incident."
)
def command(serve: bool) -> None:
    """Replay an incident through the real services, against a scripted upstream.

    It needs no key, network or config, and leaves nothing behind. It exits 1 if the response, the
    logs and the warning disagree.
    """
    raise SystemExit(0 if run(keep_serving=serve) else 1)


_WORKER = "tellwhy-worker"


def run(*, keep_serving: bool) -> bool:
    """Whether every surface agreed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with set_stage() as stage:
        # Before the server starts, whose alert job would judge the whole day as of now.
        day = _make_up_a_day(stage) if keep_serving else None
        with serving(stage):
            incident = _Replay(stage)
            incident.play()
            if day and not incident.faults:
                _keep_serving(stage, day)
    return not incident.faults


class _Replay:
    def __init__(self, stage: Stage) -> None:
        self.faults: list[str] = []
        self._stage = stage
        own_key = ("--connection", CONNECTION, "--upstream-key-env", "OWN_KEY", "--limit-usd", "30")
        added = stage.run(
            "accounts", "add", "Nightly Reports", *own_key, "--json", OWN_KEY=secrets.token_hex(16)
        )
        if added.returncode:
            raise SetupError(f"The demo could not add its account: {added.stderr}")
        self._env = {
            "TELLWHY_BASE_URL": f"{stage.urls['gateway']}/v1",
            "TELLWHY_API_KEY": json.loads(added.stdout)["key"],
            "TELLWHY_MODEL": MODEL,
            "OTEL_EXPORTER_OTLP_ENDPOINT": stage.urls["inspector"],
        }

    def play(self) -> None:
        _step("1. A customer's worker calls the gateway.")
        self._succeed()
        story = self._hit_the_cap()
        _step("4. Support pastes that sentence into `tellwhy explain`.")
        _show(("True cause", f"{story.cause}: {story.detail}"), ("What to do", story.what_to_check))
        print_span_tree(story.spans)
        _show(*(("Event", f"{one.event} {json.dumps(one.properties)}") for one in story.events))
        self._expect(len({span.trace_id for span in story.spans}) == 1, "the spans form one trace")
        self._expect(len(story.events) == 1, "one event is stored")
        _step("5. Another connection has the wrong port. Only the operator is told so.")
        self._call_the_wrong_port()
        _step("6. The cap is raised. The next call works, and the warning is gone.")
        self._stage.upstream.script()
        self._succeed()
        health = self._stage.run("health", **self._env)
        _show(("Warning", health.stdout.strip()))
        self._expect(health.returncode == 0, "a success clears the warning")
        for fault in self.faults:
            _step(f"It is not true that {fault}.", BAD)
        if not self.faults:
            _step("Every surface agreed.", GOOD)

    def _succeed(self) -> None:
        asked = self._stage.run("worker", "ask", "Say hello.", **self._env)
        _show(("Answer", asked.stdout.strip() or asked.stderr))
        self._expect(asked.returncode == 0, "a good call succeeds")

    def _hit_the_cap(self) -> Story:
        stage, reply = self._stage, Reply.capped_key()
        stage.upstream.script(reply)
        calls_before = len(stage.upstream.requests)
        asked = stage.run("worker", "ask", "Say hello.", "--json", **self._env)
        calls = len(stage.upstream.requests) - calls_before
        error = json.loads(asked.stdout)["error"]
        sentence = str(
            Failure(
                *map(error.get, ("code", "message", "action", "url")),
                request_id=error["request_id"],
            )
        )
        story = self._explain(sentence, with_spans_of=_WORKER)
        _step("2. Their upstream key reaches its cap.")
        _show(
            ("Provider", f"{reply.status} {reply.body!s}"),
            ("Gateway", f"{story.status} {story.code}; upstream calls: {calls}"),
        )
        logged = [line for line in log_lines(asked.stderr) if line["level"] == "ERROR"]
        warning = stage.run("health", **self._env).stdout.strip()
        _step("3. The customer reads the same words in three places.")
        _show(("Response", sentence), *(("Worker log", line["message"]) for line in logged))
        _show(("Warning", warning))
        served = [line for line in stage.gateway_log() if line.get("code")]
        said = [story.sentence, *(line["message"] for line in (*logged, *served))]
        self._expect(said == [sentence] * 3, "the response and both logs hold the same sentence")
        parts = (error[part] for part in ("message", "action", "url", "request_id"))
        self._expect(all(part in warning for part in parts), "the warning has the same words")
        self._expect((story.status, calls) == (402, 1), "the cap is a 402 that is not retried")
        return story

    def _call_the_wrong_port(self) -> None:
        # An account with its own upstream key is served only on that key's connection.
        _, key = Accounts(self._stage.store, self._stage.settings).add(name="Weekly Digest")
        response = httpx2.post(
            f"{self._env['TELLWHY_BASE_URL']}/chat/completions",
            headers={"authorization": f"Bearer {key}"},
            json={"model": MISROUTED_MODEL, "messages": []},
            trust_env=False,
        )
        story = self._explain(response.headers["x-request-id"])
        _show(
            ("Customer", f"{response.status_code} {response.json()['error']['message']}"),
            ("Operator", story.detail),
            ("What to do", story.what_to_check),
        )
        self._expect("ECONNREFUSED" in (story.detail or ""), "a wrong port shows as ECONNREFUSED")

    def _explain(self, pasted: str, with_spans_of: str = SERVICE) -> Story:
        def stored() -> Story | None:
            found = explain(self._stage.store, pasted)
            if isinstance(found, Story) and found.verdict_from == "gateway":
                services = {span.service for span in found.spans}
                if with_spans_of in services and any(s.kind == "server" for s in found.spans):
                    return found
            return None

        return wait_for("the request's record and spans", stored)

    def _expect(self, holds: bool, claim: str) -> None:
        if not holds:
            self.faults.append(claim)


def _make_up_a_day(stage: Stage) -> Day:
    _step("Making up a day of traffic for the inspector.")
    os.environ["TELLWHY_SECRET_KEY"] = stage.env["TELLWHY_SECRET_KEY"]
    day = Day(stage.settings, stage.store, time.time())
    day.fill()
    return day


def _keep_serving(stage: Stage, day: Day) -> None:
    """The made-up traffic goes on, so that its incident stays open."""
    day.add_requests(until=time.time())
    _step(f"The inspector is at {stage.urls['inspector']} with a made-up day. Ctrl-C stops it.")
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(2)
            day.add_requests(until=time.time())


def _step(words: str, style: str = "") -> None:
    output.console().print(text(f"\n{words}", f"bold {style}"))


def _show(*fields: tuple[str, Any]) -> None:
    output.print_fields((f"   {label}".ljust(13), value) for label, value in fields)
