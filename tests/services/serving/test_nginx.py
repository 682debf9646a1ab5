"""The manual's nginx example, in front of a real gateway."""

import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import httpx2
import pytest

from tellwhy.testing import Reply
from tests.support.gateway import CHAT
from tests.support.processes import eventually, free_port

PAGE = Path(__file__).parents[3] / "docs/production.md"


@pytest.fixture
def behind_nginx(serve, cli):
    """A client of the proxy, with a good key."""
    if not (nginx := shutil.which("nginx")) or not shutil.which("openssl"):
        pytest.skip("nginx or openssl is not installed")
    gateway, folder, port = serve(None, "--only", "gateway"), cli.folder, free_port()
    certificate = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout privkey.pem -out fullchain.pem"
    )
    subprocess.run(certificate.split(), cwd=folder, check=True, capture_output=True)
    (example,) = re.findall(r"```nginx\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    example = example.replace("127.0.0.1:8787", gateway.url.removeprefix("http://"))
    example = example.replace("listen 443", f"listen 127.0.0.1:{port}")
    example = example.replace("/etc/tellwhy", str(folder))
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    own_files = "access_log off;" + "".join(f"{name}_temp_path {name};" for name in modules)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ {own_files}\n{example} }}"
    )

    def listens():
        assert proxy.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            eventually(listens)
            with httpx2.Client(
                base_url=f"https://127.0.0.1:{port}/v1",
                headers={"authorization": f"Bearer {gateway.add_account()[1]}"},
                verify=ssl.create_default_context(cafile=folder / "fullchain.pem"),
                trust_env=False,
                timeout=60,
            ) as client:
                yield client
        finally:
            proxy.kill()


def test_large_requests_errors_and_streams_pass_through_it(behind_nginx, upstream):
    def post(headers=None, **body):
        return behind_nginx.post("/chat/completions", json=CHAT | body, headers=headers)

    assert post({"cookie": "a" * 30_000}, user="x" * 3_000_000).status_code == 200
    assert post({"authorization": "Bearer tw_wrong"}).json()["error"]["code"] == "key_invalid"

    upstream.script(Reply.stream(Reply.chunk("Hi"), ending="stall"))
    with behind_nginx.stream("POST", "/chat/completions", json=CHAT | {"stream": True}) as stream:
        assert '"Hi"' in next(stream.iter_lines())
    eventually(lambda: upstream.abandoned)
