"""The gateway, told to export to the inspector beside it."""

import contextlib
import sqlite3

from tellwhy.testing import Reply
from tests.support.gateway import config, connection

OWN_KEY = "fake-own-upstream-key-0002"


def test_what_the_gateway_stores_and_also_exports_is_stored_once(serve, cli, upstream):
    upstream.script(Reply.capped_key(), key=OWN_KEY)
    inspector = serve(config(connection("main", upstream.url)), "--only", "inspector")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": inspector.inspector_url}
    env |= {"OTEL_PROPAGATORS": "tracecontext,b3", "OTEL_TRACES_SAMPLER": "xray"}
    gateway = serve(None, "--only", "gateway", env=env)
    key = gateway.add_account(upstream_key=OWN_KEY)[1]
    assert [gateway.chat(key).status_code for _ in range(3)] == [402] * 3
    assert gateway.stop() == 0
    said = [line["message"] for line in gateway.log() if "request_id" not in line]
    assert [line.split()[0] for line in said if not line.startswith("The gateway")][:2] == [
        "OTEL_PROPAGATORS",
        "OTEL_TRACES_SAMPLER",
    ]
    assert not any("dropped" in line or "backend" in line for line in said)
    assert inspector.stop() == 0
    with contextlib.closing(sqlite3.connect(cli.folder / ".tellwhy/tellwhy.db")) as db:
        counts = [
            db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
            for table in ("requests", "events", "logs WHERE request_id IS NOT NULL", "spans")
        ]
    assert counts == [3, 3, 3, 6]
