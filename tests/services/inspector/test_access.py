import os
import shutil
import socket
import sys
import time

import httpx2
import pytest
from starlette.testclient import TestClient

from tellwhy_services.errors import SetupError
from tellwhy_services.inspector.access import COOKIE, SESSION_S, Access
from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings
from tests.support.inspector import Desk
from tests.support.servers import Server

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


def test_grpc_beyond_loopback_needs_the_ingest_token(inspector):
    with pytest.raises(SetupError, match="TELLWHY_INGEST_TOKEN"):
        inspector(["read"], grpc_listen="0.0.0.0:4317")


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


def test_a_copy_of_the_cookie_is_refused_by_every_replica_after_signing_out(
    settings, store, monkeypatch
):
    monkeypatch.setenv("TELLWHY_READ_TOKEN", TOKENS["read"])
    leaving, staying, thief = (
        TestClient(create_app(settings, store), base_url="http://localhost") for _ in range(3)
    )
    for browser in (leaving, staying):
        browser.post("/sign-in", data={"token": TOKENS["read"]})
    thief.cookies.set(COOKIE, leaving.cookies[COOKIE])
    assert granted(thief) >= {"read"}

    leaving.post("/sign-out")

    assert ["read" in granted(one) for one in (leaving, thief, staying)] == [False, False, True]
    assert thief.post("/sign-out").url.path == "/sign-in"


@pytest.mark.parametrize(
    "added",
    [
        {"x-forwarded-for": "127.0.0.1"},
        {"x-forwarded-proto": "https"},
        {"forwarded": "for=192.0.2.1"},
        {"via": "1.1 caddy"},
        {"x-real-ip": "192.0.2.1"},
        {"cf-connecting-ip": "192.0.2.1"},
        {"host": "tellwhy.example"},
    ],
)
def test_what_a_proxy_relays_needs_the_token_even_on_loopback(inspector, added):
    client = inspector(public_url="https://tellwhy.example")
    client.headers.update(added)
    assert granted(client) == set()
    assert "TELLWHY_INGEST_TOKEN" in client.post("/v1/traces", json={}).text
    client = inspector(["read"], public_url="https://tellwhy.example")
    client.headers.update(added)
    assert granted(client, TOKENS["read"]) == {"read"}


def test_a_tunnel_from_another_port_reads_no_account(inspector):
    page = inspector().get("/accounts", headers={"host": "localhost:9999"})
    assert (page.status_code, "<code>TELLWHY_READ_TOKEN</code>" in page.text) == (403, True)


class Nginx(Server):
    def __init__(self, locations):
        self.program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self.program:
            pytest.skip("nginx is not installed")
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (self.folder / "nginx.conf").write_text(
            "daemon off; pid pid; error_log log; events {} "
            f"http {{ access_log off; {paths} "
            f"server {{ listen 127.0.0.1:{self.port}; {locations} }} }}"
        )

    def command(self):
        return [self.program, "-p", self.folder, "-c", "nginx.conf", "-e", "log"]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def test_behind_real_nginx_it_is_closed_until_it_has_a_token(settings, sqlite_store, monkeypatch):
    tokenless = Desk(sqlite_store)
    monkeypatch.setenv("TELLWHY_READ_TOKEN", TOKENS["read"])
    guarded = Desk(sqlite_store, inspector={"public_url": "http://tellwhy.example"})
    tokenless.account("Ann's Shop")
    routes = {
        "plain": f"proxy_pass {tokenless.url}/;",
        "named": f"proxy_pass {tokenless.url}/; proxy_set_header Host $host;",
        "guarded": f"proxy_pass {guarded.url}/;",
    }
    # Only its system user gives this one away, and nginx changes user only when root starts it.
    if sys.platform == "linux" and os.geteuid() == 0:
        kept_alive = 'proxy_http_version 1.1; proxy_set_header Connection "";'
        routes["traceless"] = f"proxy_pass {tokenless.url}/; {kept_alive}"
    locations = "".join(f"location /{name}/ {{ {lines} }}" for name, lines in routes.items())
    site = {"host": "tellwhy.example", "origin": "http://tellwhy.example"}
    with tokenless, guarded, Nginx(locations) as nginx, httpx2.Client(trust_env=False) as http:
        assert "Ann" in http.get(f"{tokenless.url}/accounts").text
        for name in routes.keys() - {"guarded"}:
            for path in ("accounts", "api/accounts", "sign-in"):
                answer = http.get(f"{nginx.url}/{name}/{path}", headers={"host": site["host"]})
                told = answer.status_code, "TELLWHY_READ_TOKEN" in answer.text, "Ann" in answer.text
                assert told == (403, True, False), (name, path)
        assert http.post(f"{nginx.url}/plain/v1/traces", json={}).status_code == 403

        form = {"token": TOKENS["read"]}
        signed_in = http.post(f"{nginx.url}/guarded/sign-in", data=form, headers=site)
        cookie = {"cookie": signed_in.headers["set-cookie"].partition(";")[0]}
        assert "Ann" in http.get(f"{nginx.url}/guarded/accounts", headers=cookie).text
