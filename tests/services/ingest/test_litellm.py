"""What LiteLLM 1.108.22's `otel` callback exported for one request of each case, in this order.

The proxy is too large for the gate, so its spans are recorded, without stack traces and empty
values. It ran in front of `provider.py`, with a custom auth function in place of its database.
"""

import gzip
import json
from pathlib import Path

import pytest
from sqlalchemy import select

from tellwhy_services.store import schema
from tests.services.ingest.provider import CANARIES

RECORDINGS = Path(__file__).parent / "recordings"
SERVED = (None, None, ["served"])
CASES = {
    "served": SERVED,
    "streamed": SERVED,
    "broke": ("upstream_unavailable", "quota", ["failed"]),
    "cut": ("upstream_unavailable", "quota", ["failed"]),
    "lost": ("upstream_unavailable", "outage", ["failed"]),
    "closed": ("upstream_unavailable", "outage", ["failed"]),
    "fallback": (None, None, ["failed", "served"]),
    "typo": ("bad_request", "request", []),
    "capped": ("allowance_exhausted", "quota", []),
    "unknown": ("key_invalid", None, []),
    # The key may make 0 requests a minute, so waiting cannot help.
    "limited": ("allowance_exhausted", "quota", []),
    "gemini": SERVED,
    "responses": SERVED,
    "embeddings": SERVED,
}


@pytest.mark.parametrize("mode", ["default", "request-span", "v2"])
def test_each_request_has_its_verdict_and_calls_and_no_content(inspector, mode):
    sent = gzip.decompress((RECORDINGS / f"litellm-{mode}.json.gz").read_bytes())
    inspector.load(json.loads(sent))
    records = dict(zip(CASES, inspector.records(), strict=True))
    assert {
        name: (one.code, one.cause, [call.outcome for call in one.calls])
        for name, one in records.items()
    } == CASES
    assert records["served"].connection == records["broke"].connection is not None
    assert (records["served"].model, records["broke"].model) == ("good", "broke")
    assert (records["cut"].account_id, records["cut"].status) == ("cut", 200)
    assert (records["cut"].reason, records["closed"].reason) == ("no_balance", "unreachable")
    assert records["embeddings"].operation == "embeddings"
    with inspector.store.read() as db:
        stored = str(db.execute(select(schema.spans)).all()).encode()
    assert [word for word in CANARIES if word in stored] == []
    assert mode == "v2" or all(word in sent for word in CANARIES)
