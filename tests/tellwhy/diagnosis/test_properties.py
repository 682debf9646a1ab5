import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tellwhy import describe_failure, diagnose, failure_from_response
from tellwhy._diagnosis.response import ResponseReader
from tellwhy.testing import Reply

NAMES = st.sampled_from(
    [
        "error",
        "message",
        "code",
        "type",
        "detail",
        "errors",
        "cause",
        "choices",
        "data",
        "loc",
        "param",
        "status",
        "retry_after",
        "action",
        "url",
        "request_id",
        "base_resp",
        "status_code",
        "delta",
        "finish_reason",
        "usage",
        "n_ctx",
        "model",
    ]
)
WORDS = st.sampled_from(
    ["rate_limited", "quota", "Limit 1, Requested 2", "retry in 9s", "²", "429"]
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=12,
)
BODIES = st.binary() | DOCUMENTS.map(json.dumps) | DOCUMENTS.map(lambda d: f"data: {json.dumps(d)}")
HEADERS = st.dictionaries(st.sampled_from(["retry-after", "date", "x-ratelimit-reset"]), st.text())
EVENTS = st.sampled_from(
    [
        Reply.chunk("é"),
        Reply.chunk("", "stop"),
        ": hi\n\n",
        "data: [DONE]\n\n",
        "data: {",
        "\n",
        f"event: error\ndata: {Reply.throttled().body}\n\n",
    ]
)


@given(st.sampled_from([200, 400, 429, 502]), BODIES, HEADERS, st.none() | DOCUMENTS)
def test_any_response_gets_a_verdict(status, body, headers, request):
    diagnosis = diagnose(status, body, headers, request=json.dumps(request).encode())
    failure = failure_from_response(status, body, headers)
    assert (diagnosis is None) == (failure is None)
    assert diagnosis or status == 200
    if diagnosis:
        assert len(diagnosis.detail.splitlines()) == 1
        assert len(diagnosis.detail.encode().decode()) <= 500
        assert (diagnosis.retry_after or 0) >= 0


@given(DOCUMENTS | DOCUMENTS.map(ValueError), st.integers(20, 200))
def test_any_value_gets_one_short_line(value, length):
    line = describe_failure(value, max_length=length)
    assert len(line) <= length
    assert "\n" not in line


def read(pieces):
    reader = ResponseReader(200, {"content-type": "text/event-stream"})
    good = b"".join(map(reader.feed, pieces)) + reader.close()
    return list(reader.documents(good)), reader.failure


@given(st.lists(EVENTS, max_size=6), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 50))
def test_a_stream_reads_the_same_wherever_it_splits(events, line_end, size):
    whole = "".join(events).replace("\n", line_end).encode()
    assert read(whole[at : at + size] for at in range(0, len(whole), size)) == read([whole])


@pytest.mark.parametrize(
    "unit", ["[", '{"error":', "<a", "<script>", "\\", "1", "no ", "'a", "model "]
)
def test_megabytes_of_one_thing_are_survived(unit):
    """Anything quadratic would outlast the test's timeout."""
    text = unit * (2_000_000 // len(unit))
    for body in (text, json.dumps({"error": {"message": text}}), f"data: {text}"):
        assert diagnose(200, body, request=text.encode()) is not None
        assert failure_from_response(400, body).message
    assert describe_failure({"message": text})
