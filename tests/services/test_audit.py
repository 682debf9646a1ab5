import gzip
import json

import pytest
from click.testing import CliRunner

from tellwhy_services.audit.reading import MAX_LINE_BYTES
from tellwhy_services.cli import main

KEY = "sk-" + "a1B2c3D4" * 6
SENTENCE = "It is spent. — Wait. (req r-0001)"
FAILED = {"tellwhy.request_id": "r-0001", "tellwhy.error.code": "allowance_exhausted"}


def line(level="ERROR", message=SENTENCE, **fields):
    known = {"request_id": "r-0001", "code": "allowance_exhausted"} | fields
    return json.dumps({"level": level, "message": message, **known})


def event(**properties):
    return json.dumps({"event": "signed_up", "properties": properties})


def span(kind, status, attributes=FAILED, indent=None, **more):
    values = {"http.response.status_code": status, **attributes, **more}
    typed = [
        {"key": key, "value": {"stringValue" if isinstance(value, str) else "intValue": value}}
        for key, value in values.items()
    ]
    ids = {"traceId": "ab" * 16, "spanId": "cd" * 8, "parentSpanId": "ef" * 8}
    one = {**ids, "name": "POST", "kind": f"SPAN_KIND_{kind}", "attributes": typed}
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [one]}]}]}, indent=indent)


REPEAT = {"http.request.resend_count": 1}
OUTAGE = FAILED | {"tellwhy.error.code": "upstream_unavailable"}
BROKEN_AND_KEPT = [
    ("TW201", [f"calling with {KEY}"], ["calling with [redacted], max_tokens: 200000"]),
    ("TW201", [span("CLIENT", 200, url=f"/?key={KEY}", indent=2)], [span("CLIENT", 200, indent=2)]),
    ("TW202", [event(who="ann@example.com")], [event(who="acct_1")]),
    ("TW203", [span("SERVER", 502, {})], [span("CLIENT", 502, {})]),
    (
        "TW203",
        ['"POST /v1 HTTP/1.1" 502 Bad Gateway'],
        ['POST http://a "HTTP/1.1 502 Bad Gateway"'],
    ),
    ("TW203", ['{"res": {"statusCode": 502}}'], ['{"msg": "upstream said no", "status": 502}']),
    ("TW204", [line(request_id=None, message="No.")], [line()]),
    ("TW204", [line(code=None)], [line(code=None, kind="transient")]),
    ("TW204", [span("SERVER", 500, {})], [span("SERVER", 404, {})]),
    (
        "TW205",
        [span("SERVER", 429)],
        [span("SERVER", 402), span("SERVER", 200), span("CLIENT", 403)],
    ),
    ("TW206", [line("WARNING", attempt=1)], [line("WARNING", attempt=1, code="rate_limited")]),
    (
        "TW206",
        [span("CLIENT", 402, **REPEAT), span("CLIENT", 402)],
        [span("CLIENT", 503, OUTAGE), span("CLIENT", 402, **REPEAT)],
    ),
    ("TW207", [line(), line()], [line(), line(kind="quota_exhausted"), line("WARNING")]),
    ("TW207", [f"ERROR {SENTENCE}"] * 2, [f"ERROR {SENTENCE}", f"WARNING {SENTENCE}"]),
    (
        "TW208",
        [span("SERVER", 402, **{"tellwhy.error.sentence": SENTENCE}), line(message="Try later.")],
        [span("SERVER", 402, **{"tellwhy.error.sentence": SENTENCE}), f"12:00 job: {SENTENCE}"],
    ),
    ("TW209", [line(detail="Provider error")], [line(detail="Provider error (ECONNREFUSED)")]),
]


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data, *options):
        data = data if isinstance(data, bytes) else "\n".join(data).encode()
        (tmp_path / "app.log").write_bytes(data)
        return CliRunner().invoke(main, ["audit", "app.log", *options], catch_exceptions=False)

    return run


def found(result):
    return [(one["code"], one["location"]["row"]) for one in json.loads(result.stdout)]


@pytest.mark.parametrize(("code", "broken", "kept"), BROKEN_AND_KEPT)
def test_each_check_can_fail_and_can_pass(audit, code, broken, kept):
    failed, passed = audit(broken, "--json"), audit(kept, "--json")
    assert (failed.exit_code, code in dict(found(failed))) == (1, True)
    assert (passed.exit_code, found(passed)) == (0, [])


def test_a_sent_502_is_found_in_logfmt_and_in_each_access_log(audit):
    sent = [
        'time=12:00 level=info msg="request done" provider=openai path=/v1/chat status=502',
        'at=error method=POST path="/v1/chat" status_code="502" bytes=0',
        "--> POST /v1/chat \x1b[31m502\x1b[0m 1,204ms",
        "--> POST /v1/chat 502 3s",
        '[GIN] 2026/01/02 - 12:00:00 |\x1b[97;41m 502 \x1b[0m|  1.2ms |  ::1 | POST  "/v1/chat"',
        "\x1b[0mPOST /v1/chat \x1b[31m502\x1b[0m 12.345 ms - 61\x1b[0m",
        "POST /v1/chat 502 61 - 12.345 ms",
        "::1 - POST /v1/chat HTTP/1.1 502 - - 12.345 ms",
        " POST /api/chat 502 in 84ms",
    ]
    assert found(audit(sent, "--json")) == [("TW203", row + 1) for row in range(len(sent))]
    others = [
        'level=warn msg="upstream failed" status=502 attempt=1',
        "WARN provider call failed status=502 attempt=1",
        "level=info path=/v1/chat upstream_status=502 status=503",
        "level=info method=POST url=https://llm.example/v1 status=502",
        'level=info msg="saw status=502 earlier" status=200',
        "--> GET /jobs/502 200 502ms",
        "GET /a 200 502 - 502 ms",
        '[GIN] 2026/01/02 - 12:00:00 | 200 |  502µs |  ::1 | GET  "/502"',
        'DEBUG https://llm.example:443 "POST /v1/chat HTTP/1.1" 502 61',
    ]
    assert found(audit(others, "--json")) == []


@pytest.mark.parametrize("output_format", ["text", "json", "sarif", "github"])
def test_the_secret_is_never_shown(audit, output_format):
    result = audit([line(request_id=KEY)] * 2, "--output-format", output_format)
    assert "TW201" in result.output
    assert "TW207" in result.output
    assert KEY[3:15] not in result.output


def test_it_reads_on_past_broken_and_enormous_lines(audit):
    across_the_edge = "x " * (MAX_LINE_BYTES // 2 - 5) + KEY + " y" * MAX_LINE_BYTES
    lines = [
        '\ufeff{"half": ',
        '{"resourceSpans": 7}',
        "[" * 99_999,
        across_the_edge,
        f"\x1b[1m{KEY}",
    ]
    result = audit(gzip.compress("\r\n".join(lines).encode() + b"\xff"), "--json")
    assert set(found(result)) == {("TW201", 4), ("TW201", 5)}
    assert "app.log:2: it is not valid OTLP" in result.stderr
    assert "app.log:4: it is too long" in result.stderr


def test_it_says_what_it_read_and_what_it_could_not_check(audit):
    said = audit(["one", "", "two"]).stderr
    assert "No findings in 2 records." in said
    assert ("Not checked: TW202" in said, "Not checked: TW201" in said) == (True, False)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"\n", "no records"),
        (KEY.encode("utf-16"), "not UTF-8"),
        (gzip.compress(b"fine\n" * 9999)[:-20], "cannot be read to its end"),
    ],
    ids=["empty", "UTF-16", "cut short"],
)
def test_what_was_not_read_is_no_pass(audit, data, why):
    result = audit(data)
    assert (result.exit_code, why in result.stderr) == (2, True)


def test_a_configured_key_with_no_shape_is_found_on_standard_input(cli):
    connection = '[[connections]]\nname = "a"\nbase_url = "http://127.0.0.1:1"\napi_key_env = "KEY"'
    (cli.folder / "tellwhy.toml").write_text(connection)
    said = "the upstream did not like correcthorsebattery"
    assert cli("audit", "-", input=said).returncode == 0
    assert cli("audit", "-", input=said, env={"KEY": "correcthorsebattery"}).returncode == 1


def test_a_secret_is_found_on_its_own_line_wherever_the_blocks_end(audit):
    lines = [f"{number} {'fine ' * (number % 40)}" for number in range(2000)]
    rows = range(1, 2000, 97)
    for row in rows:
        lines[row - 1] += KEY
    assert found(audit(lines, "--json")) == [("TW201", row) for row in rows]


def test_another_gateways_log_gets_advice_that_its_owner_can_use(audit):
    named = {"level": 50, "req": {"id": "r-1"}, "status": 429, "err": {"code": "slow_down"}}
    nameless = {"level": "error", "msg": "request failed", "status": 502}
    result = audit([json.dumps(each) for each in (named, *[nameless] * 50)])
    assert (result.stdout.count("TW203"), result.stdout.count("TW204")) == (1, 1)
    assert ("app.log:1:" in result.stdout, "tellwhy." in result.stdout) == (False, False)
    assert "100 findings in 51 records" in result.stderr


def test_a_providers_quoted_words_are_not_taken_for_ours(audit):
    quoting = 'It said: "Fix `n` before retrying. Provider error" — Change it. (req r-0001)'
    refusal = line("WARNING", quoting, code="bad_request", type="invalid_request_error", param="n")
    assert found(audit([refusal], "--json")) == []


RECORDS = [
    {"level": "INFO", "message": "ready", "load": {"mean": float("nan")}},
    {"level": "ERROR", "message": "request failed", "request_id": "r-\ud83d", "status": 502},
    {"level": "ERROR", "message": f"with {KEY}", "request_id": "r-\ud83d", "code": "no"},
]


@pytest.mark.parametrize(
    ("text", "second", "third"),
    [
        ("\n".join(json.dumps(each | {"cost": float("inf")}) for each in RECORDS), 2, 3),
        (json.dumps(RECORDS), 1, 1),
        (json.dumps(RECORDS, indent=2), 9, 15),
        ("\ufeff" + json.dumps(RECORDS, indent="\t").replace("\n", "\r\n"), 9, 15),
        ("[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]\n", 3, 4),
        ("\n".join(json.dumps(each, indent=2) for each in RECORDS), 8, 14),
    ],
    ids=["lines", "array", "indented array", "from Windows", "an item a line", "as jq prints"],
)
def test_json_is_read_as_json_however_it_is_laid_out(audit, text, second, third):
    result = audit(text.encode(), "--json")
    expected = [("TW203", second), ("TW204", second), ("TW201", third), ("TW207", third)]
    assert found(result) == expected
    assert ("in 3 records" in result.stderr, "warning" in result.stderr) == (True, False)
    assert audit(text.encode()).exit_code == 1


@pytest.mark.parametrize("filling", ["x", "x" * MAX_LINE_BYTES], ids=["cut short", "enormous"])
def test_an_indented_object_that_cannot_be_parsed_is_still_searched(audit, filling):
    text = json.dumps([{"said": filling, "and": KEY}], indent=2)[:-6]
    assert [code for code, _ in found(audit(text.encode(), "--json"))] == ["TW201"]
