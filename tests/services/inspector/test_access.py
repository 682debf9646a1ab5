import time

import pytest
from starlette.testclient import TestClient

from tellwhy_services.errors import SetupError
from tellwhy_services.inspector.access import COOKIE, SESSION_S, Access
from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings

TOKENS = {right: f"the-{right}-token-000001" for right in ("read", "ingest", "admin")}
PUBLIC = {"listen": "0.0.0.0:4318"}
CALLS = {
    "read": [("GET", "/"), ("GET", "/api/failures"), ("GET", "/metrics"), ("GET", "/openapi.json")],
    "ingest": [("POST", "/v1/traces")],
    "admin": [("POST", "/api/accounts")],
}


@pytest.fixture
def inspector(settings, sqlite_store, monkeypatch):
    def start(rights=(), **section):
        for right in rights:
            monkeypatch.setenv(f"TELLWHY_{right.upper()}_TOKEN", TOKENS[right])
        app = create_app(Settings(inspector=section), sqlite_store)
        return TestClient(app, base_url="http://localhost", follow_redirects=False)

    return start


def granted(client, token=None):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return {
        right
        for right, calls in CALLS.items()
        for method, path in calls
        if client.request(method, path, headers=headers, json={}).status_code not in (401, 403)
    }


def test_loopback_is_open_except_to_admin_routes_and_foreign_pages(inspector):
    client = inspector()
    assert granted(client) == {"read", "ingest"}
    for foreign in ({"host": "evil.example"}, {"origin": "http://localhost:9"}, {"origin": "null"}):
        assert client.get("/", headers=foreign).status_code == 403
        assert client.post("/v1/traces", headers=foreign, json={}).status_code == 403
    assert "default-src 'none'" in client.get("/nothing").headers["content-security-policy"]


@pytest.mark.parametrize("section", [PUBLIC, {"allowed_hosts": ["inspector.example"]}])
def test_elsewhere_it_needs_a_token_and_what_has_none_is_closed(inspector, section):
    with pytest.raises(SetupError, match="TELLWHY_READ_TOKEN"):
        inspector(**section)
    client = inspector(["read"], **section)
    assert (granted(client), granted(client, TOKENS["read"])) == (set(), {"read"})
    assert client.get("/healthz").status_code == 200


def test_each_token_opens_its_own_routes_only(inspector):
    client = inspector(TOKENS, **PUBLIC)
    assert {right: granted(client, token) for right, token in TOKENS.items()} == {
        right: {right} for right in TOKENS
    }


def test_a_browser_signs_in_once_and_can_then_only_read(inspector):
    client = inspector(TOKENS, **PUBLIC)
    assert 'value="/failures?code=x"' in client.get("/failures?code=x").text
    assert client.post("/sign-in", data={"token": TOKENS["admin"]}).status_code == 401

    signed_in = client.post("/sign-in", data={"token": TOKENS["read"], "then": "//evil.example"})

    assert (signed_in.headers["location"], granted(client)) == ("/", {"read"})
    assert TOKENS["read"] not in str(signed_in.headers)
    expired = Access(Settings().inspector).new_session(time.time() - SESSION_S)
    for cookie in (expired, f"9{client.cookies[COOKIE]}"):
        client.cookies.clear()
        client.cookies.set(COOKIE, cookie)
        assert granted(client) == set()
