"""Support's work, in real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tellwhy._errors.failure import render_sentence
from tellwhy.testing import Reply

MARKUP = '<img src=x onerror="document.title=1">'
TOKEN = "the-read-token-000001"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        browser.close()


def test_from_a_pasted_sentence_to_the_cause_and_the_dark_account(serve, upstream, page):
    gateway = serve(env={"TELLWHY_READ_TOKEN": TOKEN})
    complaints, addresses = [], []
    page.goto(gateway.inspector_url)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: addresses.append(request.url))
    page.get_by_label("Read token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_contain_text("tellwhy accounts add")

    key = gateway.add_account(MARKUP, upstream_key="fake-own-key-0002")[1]
    upstream.script(Reply.error(403, f"Key limit exceeded {MARKUP}"))
    gateway.chat("tw_not_one_of_ours")
    error = gateway.chat(key, model=MARKUP).json()["error"]
    sentence = render_sentence(*map(error.get, ("message", "action", "url", "request_id")))
    gateway.explain(sentence)
    page.get_by_role("searchbox").fill(f"openai.APIStatusError: Error code: 402 - {sentence}")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("spending limit")
    expect(page.locator(".verdict")).to_contain_text(f"Key limit exceeded {MARKUP}")
    page.locator("summary").first.press("Enter")
    expect(page.get_by_text("tellwhy.error.sentence").first).to_be_visible()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    reply = page.evaluate("navigator.clipboard.readText()")
    assert (sentence in reply, "Key limit" in reply) == (True, False)

    page.get_by_role("link", name="Failures", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Code").select_option("key_invalid")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    assert "code=key_invalid" in page.url

    page.get_by_role("link", name="Overview").click()
    page.locator("#dark").get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("main")).to_contain_text("Failing for")

    page.set_viewport_size({"width": 360, "height": 700})
    for path in (
        "",
        "failures",
        "accounts",
        "connections",
        "events",
        f"requests/{error['request_id']}",
    ):
        page.goto(f"{gateway.inspector_url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.locator("main img").count() == 0
    assert complaints == []
    assert all(url.startswith(gateway.inspector_url) and TOKEN not in url for url in addresses)
