"""The work of support and on-call, in real Chromium."""

import csv
import re
import shutil
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx2
import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from tellwhy import Reason
from tellwhy._errors.failure import render_sentence
from tellwhy._internal import CapExhausted
from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.alerts.events import AccountDark
from tellwhy_services.alerts.watch import reset_connection
from tellwhy_services.demo.day import Day
from tellwhy_services.store.accounts import Accounts, Status
from tellwhy_services.store.writes import append_events
from tests.support import otlp
from tests.support.gateway import CHAT, SECRET, config, connection
from tests.support.inspector import Desk
from tests.support.processes import eventually

MARKUP = '<img src=x onerror="document.title=1">'
TOKEN = "the-read-token-000001"
ADMIN_TOKEN = "the-admin-token-000001"
KEY = "sk-proj-abcdefghijklmnopqrstuvwxyz012345"
PAGES = ["", "incidents", "dark", "failures", "accounts", "connections", "events", "sinks"]
PAGES += ["unrecognised"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield context.new_page()


@pytest.fixture
def desk(sqlite_store, monkeypatch):
    monkeypatch.delenv("TELLWHY_READ_TOKEN", raising=False)
    with Desk(sqlite_store) as started:
        yield started


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def follow(page, name, within="body"):
    with page.expect_navigation():
        page.locator(within).get_by_role("link", name=name).first.click()


def sign_in(page, token=TOKEN):
    page.get_by_label("Read token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def heading(page):
    return page.get_by_role("heading", level=1)


def test_from_a_pasted_sentence_to_the_cause_the_reply_and_the_failing_sink(
    serve, upstream, page, closed_port
):
    hook = f'url = "http://127.0.0.1:{closed_port}/path-is-secret"'
    sink = f'[[analytics.sinks]]\ntype = "webhook"\nname = "crm"\n{hook}\nsecret_env = "HOOK"'
    toml = config(connection("main", upstream.url), rest=sink)
    gateway = serve(toml, env={"TELLWHY_READ_TOKEN": TOKEN, "HOOK": "whsec_" + "A" * 32})
    complaints, addresses = [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda said: "401" in said.text or complaints.append(said.text))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(f"{gateway.inspector_url}/sign-in")
    sign_in(page)
    expect(page.get_by_role("main")).to_contain_text("tellwhy accounts add")

    key = gateway.add_account(MARKUP, upstream_key="fake-own-key-0002")[1]
    upstream.script(Reply.error(403, f"Key limit exceeded {MARKUP}"))
    error = gateway.chat(key, model="<img src=y>").json()["error"]
    sentence = render_sentence(*map(error.get, ("message", "action", "url", "request_id")))
    read = {"authorization": f"Bearer {TOKEN}"}
    sinks = f"{gateway.inspector_url}/api/sinks"
    eventually(lambda: gateway.http.get(sinks, headers=read).json()[0]["last_error"])

    page.context.clear_cookies()
    search(page, f"openai.APIStatusError: Error code: 402 - {sentence} for {KEY}")
    assert KEY not in page.content()
    sign_in(page)
    expect(heading(page)).to_contain_text("spending limit")
    expect(page.locator(".verdict")).to_contain_text(f"Key limit exceeded {MARKUP}")
    page.locator("#spans summary").first.press("Enter")
    expect(page.get_by_text("tellwhy.error.sentence").first).to_be_visible()
    page.locator("#logs summary").click()
    expect(page.locator("#logs").get_by_text("Key limit exceeded")).to_be_visible()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    reply = page.evaluate("navigator.clipboard.readText()")
    assert (sentence in reply, "Key limit" in reply) == (True, False)

    follow(page, "Overview")
    expect(page.locator("#dark").get_by_role("link", name=MARKUP)).to_be_visible()
    follow(page, "crm")
    expect(page.get_by_role("main")).to_contain_text(re.compile(r"Backlog\s*1 event.*ECONN", re.S))
    assert "path-is-secret" not in page.content()
    for path in PAGES:
        page.goto(f"{gateway.inspector_url}/{path}")
        assert page.locator("main img").count() == 0

    copied = page.context.cookies()
    with page.expect_navigation():
        page.get_by_role("button", name="Sign out").click()
    page.context.add_cookies(copied)
    page.goto(shared := f"{gateway.inspector_url}/failures?since=today")
    sign_in(page, "a wrong token")
    expect(page.get_by_role("alert")).to_contain_text("not the read token")
    page.reload()
    sign_in(page)
    expect(page).to_have_url(shared)
    assert complaints == []
    assert all(url.startswith(gateway.inspector_url) for url in addresses)
    assert not any(TOKEN in url or KEY in url for url in addresses)


def test_a_mended_sinks_alarm_clears_and_what_it_refuses_is_shown(serve, cli, upstream, page):
    with ScriptedUpstream() as hook:
        sink = f'[[analytics.sinks]]\ntype = "webhook"\nname = "crm"\nurl = "{hook.url}"'
        toml = config(connection("main", upstream.url), rest=f'{sink}\nsecret_env = "HOOK"')
        gateway = serve(toml, env=(env := {"HOOK": "whsec_" + "A" * 32}))
        keys = [gateway.add_account(upstream_key=f"fake-own-key-000{n}")[1] for n in range(2)]
        upstream.script(Reply.capped_key())

        def sink_when(holds):
            def look():
                return holds(gateway.http.get(f"{gateway.inspector_url}/api/sinks").json()[0])

            eventually(look)
            page.goto(f"{gateway.inspector_url}/sinks")
            return page.locator(".verdict")

        hook.script(Reply(503, "down"))
        refused = gateway.chat(keys[0]).headers["x-request-id"]
        expect(sink_when(lambda sink: sink["last_error"])).to_contain_text("sinks test crm")
        assert "`" not in page.locator("main").inner_text()

        hook.script(
            lambda sent: Reply.error(400, "No <b>") if refused in str(sent.json()) else Reply(204)
        )
        assert cli("sinks", "test", "crm", env=env).returncode == 0
        gateway.chat(keys[1])
        card = sink_when(lambda sink: sink["set_aside"] and sink["state"] == "up_to_date")
        expect(card).not_to_contain_text("Deliveries fail")
        expect(card).to_contain_text("tellwhy sinks replay crm --set-aside")
        expect(card.locator("tbody tr")).to_contain_text(["No <b>"])


def test_what_the_stock_sdk_retries_and_gives_up_on(serve, upstream, page, closed_port):
    dead = connection("dead", f"http://127.0.0.1:{closed_port}/v1")
    gateway = serve(config(dead + connection("main", upstream.url)))
    key = gateway.add_account()[1]

    def call(key, *, in_step=None, **options):
        """Gives each attempt's request id, and the error."""
        ids = []

        def note(response):
            response.read()
            ids.append(response.headers["x-request-id"])
            if in_step:
                in_step.wait(60)

        with httpx2.Client(trust_env=False, event_hooks={"response": [note]}) as http:
            sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, http_client=http)
            with pytest.raises(openai.APIError) as raised:
                sdk.with_options(**options).chat.completions.create(**CHAT)
        return ids, raised.value

    def stored(path):
        return gateway.http.get(f"{gateway.inspector_url}/api/{path}")

    upstream.script(Reply.error(500, "It broke."))
    lone, _ = call(key)
    in_step = threading.Barrier(2)
    with ThreadPoolExecutor() as pool:
        twins = [pool.submit(call, key, in_step=in_step) for _ in range(2)]
    ours, theirs = (twin.result()[0] for twin in twins)
    eventually(lambda: stored("failures").json()["total"] == 9)
    eventually(lambda: len(stored(f"requests/{lone[0]}").json()["spans"]) > 2)

    page.goto(f"{gateway.inspector_url}/requests/{ours[1]}")
    expect(page.locator("#attempts")).to_contain_text("cannot be told apart")
    assert not any(other[:8] in page.content() for other in theirs)
    page.goto(f"{gateway.inspector_url}/requests/{lone[1]}")
    expect(page.locator("#attempts h2")).to_have_text("Possible attempts of this call")
    expect(page.locator("#attempts td:first-child")).to_have_text(["1", "2 this one", "3"])
    assert lone[0] not in page.locator("#spans").inner_html()
    follow(page, "The upstream had a server error", "#attempts")
    calls = [re.compile("dead.*ECONNREFUSED", re.S), re.compile("main.*server error.*500", re.S)]
    expect(page.locator("#calls tbody tr")).to_have_text(calls)

    upstream.script(Reply.silent())
    _, timeout = call(key, timeout=1, max_retries=0)
    eventually(lambda: stored("failures?code=cancelled").json()["total"])
    search(page, f"openai.{type(timeout).__name__}: {timeout}")
    follow(page, "The caller hung up after")
    verdict = page.locator(".verdict.cancelled")
    expect(verdict).to_contain_text(re.compile(r"connection main, which sent no output in \d"))
    expect(verdict).to_contain_text("longer timeout")
    expect(page.locator("#reply")).to_contain_text("Your client closed the connection")


def test_a_loose_match_is_a_list_that_can_be_shared_and_gone_back_to(desk, page):
    sentence = "The model is overloaded for now. — Try again soon. (req 1)"
    ids = desk.record(range(25), "upstream_unavailable", sentence=sentence)
    page.goto(desk.url)
    search(page, " ")
    expect(heading(page)).to_have_text("Search")

    search(page, "nothing like it 77")
    expect(page.get_by_role("searchbox")).to_have_value("nothing like it 77")
    follow(page, "Failures")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_be_visible()

    search(page, ids[3][:5])
    expect(page.locator("#matched")).to_contain_text(f"begins with {ids[3][:5]}")

    search(page, f"Hello,\n> The model is overloaded for now.\nMy key is {KEY}")
    expect(page.locator(".pager")).to_contain_text("1 to 20 of 25")
    follow(page, "Older")
    shared = page.url
    follow(page, "The request failed")
    page.go_back()
    expect(page.locator(".pager")).to_contain_text("21 to 25 of 25")
    assert (page.url, "sk-" in shared) == (shared, False)
    follow(page, "Newer")
    expect(page.locator("tbody tr").first).to_contain_text(ids[0])


def test_support_is_never_shown_a_chance_match_or_a_missing_id_as_the_answer(desk, page):
    (wanted,) = desk.record([30], "rate_limited", account_id=desk.account("Øresund"))
    desk.record([20], None, client_request_id="100234")
    gone = str(uuid.uuid4())
    page.goto(desk.url)
    search(page, f"Ticket #100234: please check request {wanted[:8]}")
    expect(page).to_have_url(re.compile(wanted))
    search(page, "Ticket #100234 is urgent")
    page.reload()
    expect(page.locator("#matched")).to_contain_text("The caller's id is 100234")
    search(page, f"{gone} and {wanted} failed")
    expect(page.locator("#not-found")).to_contain_text(gone)
    expect(page).to_have_url(f"{desk.url}/requests/{wanted}")
    search(page, "we raised our timeout to 60s, and still get HTTP 402")
    expect(heading(page)).to_have_text("No request matches")
    search(page, "oresund")
    expect(heading(page)).to_have_text("Øresund")


def test_a_request_shows_only_its_own_branch_of_a_shared_trace(desk, page):
    trace = otlp.Trace("app")
    sent = [parent := trace.span(1, {}, took=9)]
    ids = {}
    for name in ("left", "right"):
        # Alike in all but their place in the trace, and refused one after the other.
        same = {"trace_id": trace.id, "model": "m", "body_bytes": 9, "should_retry": True}
        (ids[name],) = desk.record([50 - len(ids)], "rate_limited", **same)
        sent += [call := trace.span(1, {}, parent=parent, error=True) | {"name": f"{name} call"}]
        sent += [trace.call(call, 429, {"tellwhy.request_id": ids[name]})]
        place = {"traceId": trace.id, "spanId": call["spanId"]}
        sent += [otlp.log_record(f"{name} gave up", severity=17) | place]
    for signal in ("traces", "logs"):
        body = otlp.export_request(
            *(one for one in sent if ("kind" in one) == (signal == "traces"))
        )
        httpx2.post(f"{desk.url}/v1/{signal}", json=body, trust_env=False).raise_for_status()

    for ours, theirs in (("left", "right"), ("right", "left")):
        page.goto(f"{desk.url}/requests/{ids[ours]}")
        for section, text in (("#spans", "call"), ("#logs", "gave up")):
            expect(page.locator(section)).to_contain_text(f"{ours} {text}")
            expect(page.locator(section)).not_to_contain_text(theirs)
            expect(page.locator("#others")).to_contain_text(f"{theirs} {text}")
        expect(page.locator("#others h2")).to_contain_text("Another call")
        expect(page.locator("#others .bad, #attempts")).to_have_count(0)


def test_from_the_overview_through_an_incident_to_its_accounts_and_its_end(
    sqlite_store, monkeypatch, browser, page
):
    monkeypatch.setenv("TELLWHY_SECRET_KEY", SECRET)
    monkeypatch.setenv("TELLWHY_ADMIN_TOKEN", ADMIN_TOKEN)
    formula = "=HYPERLINK(1), <img src=x>"
    with Desk(sqlite_store) as desk:
        Day(desk.settings, desk.store, time.time(), hours=1).fill()
        Accounts(desk.store, desk.settings).change("Harbour Analytics", name=formula)
        page.goto(desk.url)
        expect(page.locator("#live > :first-child")).to_contain_text("acme-chat-large on main")
        follow(page, "The provider is overloaded", ".incident")
        address = page.url
        expect(page.locator("#messages li")).to_contain_text(["overloaded", "error on shard"])
        expect(page.locator("#timeline")).to_contain_text("The incident was opened")
        expect(page.locator("#charts line.usual")).to_have_count(2)
        assert page.locator("#charts rect.failed").count() > 30
        gone = page.locator("#harmed tr", has_text="Birch & Bloom")
        expect(gone).to_contain_text("Not served since")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download as CSV").click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            rows = {row["account_name"]: row for row in csv.DictReader(file)}
        assert (rows["Birch & Bloom"]["served_since"], f"'{formula}" in rows) == ("no", True)
        assert "Øresund Logistics" in rows
        assert len(rows) == page.locator("#harmed tbody tr").count()

        page.get_by_text("Acknowledge with a note").click()
        page.get_by_label("Note").fill(f"Ann is on it {MARKUP}")
        for token in ("not the admin token", ADMIN_TOKEN):
            page.get_by_label("Admin token").fill(token)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_count(int(token != ADMIN_TOKEN))
        expect(page.locator(".acknowledged")).to_contain_text(f"Ann is on it {MARKUP}")

        follow(page, "The provider is overloaded", "#samples")
        follow(page, "incident inc_")
        expect(page).to_have_url(address)
        search(page, f"We were paged about {address.rpartition('/')[2]}.")
        expect(page).to_have_url(address)
        follow(page, "Connections")
        expect(page.locator(".models .lead")).to_have_text(
            ["acme-chat-large incident", "acme-chat"]
        )
        page.goto(f"{desk.url}/unrecognised")
        expect(page.locator("#reasons tbody tr")).to_have_count(len(Reason))

        with browser.new_context(viewport={"width": 360, "height": 700}) as phone:
            small = phone.new_page()
            for url in (address, *(f"{desk.url}/{path}" for path in PAGES)):
                assert small.goto(url).ok
                assert small.evaluate("document.documentElement.scrollWidth") == 360, url
                assert small.locator("main img").count() == 0, url

        Accounts(desk.store, desk.settings).change("Pebble Notes", status=Status.ACTIVE)
        reset_connection(desk.settings, desk.store, "main", time.time())
        page.goto(desk.url)
        expect(page.locator(".incident")).to_have_count(0)
        expect(page.locator("#resolved")).to_contain_text("The provider is overloaded")
        follow(page, "not called since")
        follow(page, "Pebble Notes")
        expect(page.locator(".verdict")).to_contain_text("has not called since")


def test_every_list_pages_both_ways(desk, page):
    outage = {"cause": "outage", "reason": "overloaded", "connection": "main"}
    for number in range(55):
        account = desk.account(f"{'aB'[number % 2]} {number:02}")
        desk.record([2000, 1000, 100], "upstream_unavailable", account_id=account, **outage)
    capped = desk.account("Capped")
    desk.record([5000], "allowance_exhausted", account_id=capped, cause="quota", reason="key_cap")
    cap = CapExhausted(limit_usd=30, trialing=False)
    events = [AccountDark(code="c", failures=1, since=datetime.now(UTC)), *[cap] * 120]
    with desk.store.write() as db:
        append_events(db, [one.to_wire(account_id=capped, request_id=None) for one in events])

    for path, total in (("dark", 56), ("accounts", 56), ("failures", 166), ("events", 121)):
        page.goto(f"{desk.url}/{path}")
        first = page.locator("tbody a").all_inner_texts()
        for way, shown in (("next", "51 to"), ("prev", "1 to 50")):
            with page.expect_navigation():
                page.locator(f"[rel={way}]").click()
            expect(page.locator(".pager span")).to_have_text(re.compile(f"^{shown}.* {total} "))
        assert page.locator("tbody a").all_inner_texts() == first
    follow(page, "Only alerts 1")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"account_dark\s+Capped")])
    search(page, "cAPP")
    expect(page.locator(".verdict")).to_contain_text("Dark for 1 hour")


def test_the_chart_its_links_and_the_time_filters_agree(desk, page):
    # The hour's chart starts on a whole minute, so it leaves out the oldest of these.
    desk.record([*range(3500, 3600, 2), 10], "rate_limited", reason="throttled", connection="main")
    desk.record([20], "rate_limited", reason="throttled")
    for link in (".legend a:has(.rate_limited)", "#causes li:last-child a"):
        page.goto(f"{desk.url}/?since=1h")
        count = page.locator(link).locator("..").inner_text().split()[-1]
        with page.expect_navigation():
            page.locator(link).click()
        expect(page.locator(".pager span")).to_have_text(re.compile(rf"\b{count} requests?$"))

    desk.record([15], None)
    page.goto(desk.url)
    expect(page.locator(".chart a:not([href]) rect")).to_have_class(["ok"])

    page.goto(f"{desk.url}/failures")
    latest, before = page.locator("tbody time").all_inner_texts()[:2]
    for since, until, shown in (
        (before, "", "2 requests"),
        (latest.split()[1], "", "1 request"),
        ("yesterday", "today", "1 to 50 of 52"),
        (latest, before, "The range is backwards"),
    ):
        page.get_by_label("Since").fill(since)
        page.get_by_label("Until").fill(until)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator(".pager span, [role=alert]")).to_have_text(re.compile(f"^{shown}"))


def test_the_overview_refreshes_itself_and_says_when_it_cannot(desk, page):
    page.clock.install()
    page.goto(desk.url)
    page.get_by_role("searchbox").fill("half typed")
    desk.record([1], "rate_limited")
    page.clock.fast_forward(10_000)
    expect(page.locator("#live")).to_contain_text("1 request, 1 failed")
    expect(page.locator("#connections")).to_contain_text("Never called")
    expect(page.get_by_role("searchbox")).to_have_value("half typed")
    desk.stop()
    page.clock.fast_forward(10_000)
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_on_a_phone_with_long_names_and_no_clipboard(desk, browser):
    long = "x" * 150
    account = desk.account(f"Internationalisation Partners {long}")
    fields = {"account_id": account, "model": long, "connection": long, "sentence": long}
    (request_id,) = desk.record([2000], "allowance_exhausted", trace_id="ab" * 16, **fields)
    sent = otlp.traces(otlp.span("a", request_id), otlp.span(long, request_id, **{long: long}))
    named = {"key": "service.name", "value": {"stringValue": long}}
    sent["resourceSpans"][0]["resource"] = {"attributes": [named]}
    httpx2.post(f"{desk.url}/v1/traces", json=sent, trust_env=False).raise_for_status()

    with browser.new_context(viewport={"width": 360, "height": 700}, permissions=[]) as phone:
        page = phone.new_page()
        for path in (*PAGES, f"accounts/{account}", f"requests/{request_id}"):
            assert page.goto(f"{desk.url}/{path}").ok
            page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        tracks = [track.bounding_box() for track in page.locator("#spans svg").all()]
        assert (len(tracks), len({(box["x"], box["width"]) for box in tracks})) == (2, 1)
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("status")).to_contain_text("did not allow copying")
        assert long in page.evaluate("getSelection().toString()")
