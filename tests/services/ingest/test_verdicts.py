"""What a received request's record says of its outcome."""

import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tellwhy import Cause, Code
from tellwhy._internal import attributes
from tellwhy_services.queries.story import story_of_request
from tellwhy_services.queries.unrecognised import list_unrecognised
from tests.support.otlp import Trace, log_record

CAPPED = "Key limit exceeded (total limit)."
CHAT = {"gen_ai.operation.name": "chat"}
NO_DB = ("OperationalError", "The database is away.")
CALL_ID = "99950bf3-7d10-4790-b49f-67657e723319"


def verdict(inspector):
    (record,) = inspector.records()
    return record.code, record.cause, record.reason


def litellm(status, raised=None, *, server_status=None):
    """As its `otel` callback writes them: its own server span, inside that of FastAPI."""
    trace = Trace("litellm")
    outer = trace.server(server_status or status, took=2)
    dependencies = trace.span(1, {}, parent=outer)
    inner = trace.server(status, parent=dependencies, raised=raised)
    known = {
        "litellm.call_id": CALL_ID,
        "metadata.user_api_key_user_id": "cust_ann",
        "metadata.user_api_key_max_budget": 30.0,
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.response.id": CALL_ID if raised else "chatcmpl-77",
        "http.response.status_code": status,
    }
    return outer, dependencies, inner, trace.span(1, known, parent=inner, raised=raised)


def relayed(name, message):
    return f"litellm.exceptions.{name}", f"litellm.{name}: {name}: OpenAIException - {message}"


@pytest.mark.parametrize(
    ("status", "raised", "expected"),
    [
        (403, relayed("APIError", CAPPED), ("upstream_unavailable", "quota", "key_cap")),
        (
            401,
            relayed("AuthenticationError", "Incorrect API key provided."),
            ("upstream_unavailable", "credential", "bad_key"),
        ),
        (
            500,
            relayed("InternalServerError", "Connection error."),
            ("upstream_unavailable", "outage", "unreachable"),
        ),
        (
            422,
            ("BudgetExceededError", "Budget has been exceeded! Current cost: 31, Max budget: 30"),
            ("allowance_exhausted", "quota", "key_cap"),
        ),
        (
            401,
            ("KeyNotFoundError", "Authentication Error, Invalid API key provided."),
            ("key_invalid", None, "unknown_key"),
        ),
        (
            429,
            ("ProxyRateLimitError", "litellm.RateLimitError: Rate limit exceeded for user: ann."),
            ("rate_limited", "rate", "account_rate_limit"),
        ),
        (200, None, (None, None, None)),
    ],
)
def test_litellms_own_refusals_are_the_customers_and_what_it_relays_is_not(
    inspector, status, raised, expected
):
    inspector.send(*litellm(status, raised))
    inspector.settle()
    story = inspector.explain(f"x-litellm-call-id: {CALL_ID}")
    assert (story.code, story.cause, story.reason) == expected
    assert (story.account_id, story.service, len(story.spans)) == ("cust_ann", "litellm", 4)
    capped = [{"limit_usd": 30.0, "trialing": False}] if status == 422 else []
    assert [event["properties"] for event in inspector.events()] == capped


def test_a_stream_that_broke_after_its_200_is_a_failure(inspector):
    inspector.send(*litellm(500, relayed("APIConnectionError", "Overloaded"), server_status=200))
    (record,) = inspector.records()
    assert (record.status, record.reason) == (200, "overloaded")


def test_a_200_is_a_success_though_another_service_failed_on_the_way(inspector):
    trace = Trace()
    server = trace.server()
    failed = trace.call(server, 503, {"url.full": "http://search/query"})
    theirs = {"tellwhy.error.code": "upstream_unavailable"}
    inspector.send(server, failed, trace.server(503, theirs, parent=failed, service="search"))
    assert verdict(inspector) == (None, None, None)


@pytest.mark.parametrize(
    ("status", "raised", "own_key", "expected"),
    [
        (403, ("Error", CAPPED), False, ("upstream_unavailable", "quota", "key_cap")),
        (403, ("Error", CAPPED), True, ("allowance_exhausted", "quota", "key_cap")),
        (429, None, False, ("rate_limited", "rate", "throttled")),
        (401, None, False, ("upstream_unavailable", "credential", "bad_key")),
        (
            None,
            ("Error", "connect ECONNREFUSED 10.0.0.1:443"),
            False,
            ("upstream_unavailable", "outage", "unreachable"),
        ),
        (None, ("httpx.ReadTimeout", ""), False, ("upstream_unavailable", "outage", "timeout")),
    ],
)
def test_a_502_is_explained_by_the_call_behind_it(inspector, status, raised, own_key, expected):
    trace = Trace()
    server = trace.server(502, {"tellwhy.own_key": own_key})
    inspector.send(server, trace.call(server, status, raised=raised))
    assert verdict(inspector) == expected


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (("KeyError", "'choices'"), ("upstream_unavailable", "outage", "crash")),
        (
            ("openai.PermissionDeniedError", f"Error code: 403 - {CAPPED}"),
            ("upstream_unavailable", "quota", "key_cap"),
        ),
        (None, ("upstream_unavailable", "outage", "crash")),
    ],
)
def test_a_500_is_explained_by_its_exception(inspector, raised, expected):
    inspector.send(Trace().server(500, raised=raised))
    assert verdict(inspector) == expected


def test_a_call_that_a_retry_overcame_is_not_blamed(inspector):
    trace = Trace()
    server = trace.server(500, took=9, raised=("KeyError", "'choices'"))
    inspector.send(server, trace.call(server, 429), trace.call(server, 200, at=3))
    assert verdict(inspector) == ("upstream_unavailable", "outage", "crash")


@pytest.mark.parametrize(
    ("failed", "served", "code"),
    [
        ("chat", "embeddings", "rate_limited"),
        ("chat", "rerank", "rate_limited"),
        ("chat", "generate_content", None),
        ("embeddings", "embeddings", None),
        ("embeddings", "chat", None),
    ],
)
def test_an_embedding_makes_up_only_for_an_embedding(inspector, failed, served, code):
    trace = Trace()
    server = trace.server(200, path="/ask", took=9)
    first, second = ({"gen_ai.operation.name": name} for name in (failed, served))
    inspector.send(server, trace.call(server, 429, first), trace.call(server, 200, second, at=3))
    (record,) = inspector.records()
    assert (record.code, record.operation) == (code, failed if code else served)


def test_a_models_name_is_not_taken_for_the_error(inspector):
    model = {"gen_ai.request.model": "key limit exceeded"}
    inspector.send(Trace().server(400, model, raised=("Error", "No model key limit exceeded.")))
    assert verdict(inspector)[:2] == ("bad_request", "request")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"code": "allowance_exhausted"}, ("allowance_exhausted", "quota", None)),
        (
            {"code": "subscription_inactive"},
            ("subscription_inactive", None, "subscription_inactive"),
        ),
        ({"code": "upstream_unavailable"}, ("upstream_unavailable", None, None)),
        (
            {"code": "upstream_unavailable", "detail": f"status 403: {CAPPED}"},
            ("upstream_unavailable", "quota", "key_cap"),
        ),
        ({"code": "bad_request", "reason": "too_large"}, ("bad_request", "request", "too_large")),
        ({"code": "bad_request", "detail": CAPPED}, ("bad_request", "request", None)),
        ({"cause": "rate"}, ("rate_limited", "rate", None)),
        ({"code": ["seventh"], "reason": 7}, ("upstream_unavailable", "outage", "crash")),
    ],
)
def test_what_a_service_says_is_carried_and_a_code_alone_does(inspector, said, expected):
    attributes = {f"tellwhy.error.{name}": value for name, value in said.items()}
    inspector.send(Trace().span(2, attributes, error=True))
    assert verdict(inspector) == expected


@pytest.mark.parametrize(
    ("status", "attributes", "raised"),
    [
        (499, {}, None),
        (460, {}, None),
        (200, {"tellwhy.cancelled": True}, None),
        (0, {"component": "proxy", "response_flags": "DC"}, ()),
        (0, {"rpc.grpc.status_code": 1}, ()),
        (502, {}, ("*errors.errorString", "context canceled")),
        (500, {}, ("starlette.requests.ClientDisconnect", "")),
    ],
)
def test_a_caller_who_hung_up_neither_failed_nor_succeeded(inspector, status, attributes, raised):
    trace = Trace()
    server = trace.server(status, attributes, took=30, raised=raised)
    if raised is not None:
        server["status"] = {"code": 2}
    inspector.send(server, trace.call(server, None, CHAT, took=30))
    (record,) = inspector.records()
    assert (record.cancelled, record.code) == (True, None)
    assert [(one.outcome, round(one.silent_s)) for one in record.calls] == [("abandoned", 30)]


def test_a_mesh_in_front_does_not_hide_a_gateways_own_refusal(inspector):
    trace, envoy = Trace("ingress"), {"component": "proxy"}
    ingress = trace.server(401, envoy)
    hop = trace.call(ingress, 401, envoy | {"url.full": "http://llm/v1/chat/completions"})
    refused = trace.server(401, parent=hop, service="llm", raised=("Error", "Invalid API key."))
    inspector.send(ingress, hop, refused)
    assert verdict(inspector) == ("key_invalid", None, "unknown_key")


def test_of_calls_side_by_side_the_failed_one_explains_a_502(inspector):
    trace = Trace()
    server = trace.server(502, path="/compare", took=9)
    failed = trace.call(server, 403, CHAT, raised=("Error", CAPPED))
    inspector.send(server, failed, trace.call(server, 200, CHAT, took=5))
    assert verdict(inspector) == ("upstream_unavailable", "quota", "key_cap")


@pytest.mark.parametrize(("status", "reason"), [(504, "timeout"), (200, None)])
def test_a_call_that_the_services_own_deadline_ended_is_no_success(inspector, status, reason):
    trace = Trace()
    server = trace.server(status, path="/ask", took=31)
    inspector.send(server, trace.call(server, None, CHAT, took=30, raised=("CancelledError", "")))
    (record,) = inspector.records()
    assert (record.reason, record.cancelled) == (reason, not reason)
    assert [(one.outcome, round(one.silent_s)) for one in record.calls] == [("abandoned", 30)]


@pytest.mark.parametrize("root_kind", [2, 1])
def test_a_code_fails_its_work_on_any_span_of_the_service(inspector, root_kind):
    trace = Trace()
    root = trace.span(root_kind, {"tellwhy.account_id": "ann", "http.response.status_code": 200})
    inspector.send(root, trace.span(1, {"tellwhy.error.code": "allowance_exhausted"}, parent=root))
    assert inspector.dark() == {"ann": ("allowance_exhausted", 1)}
    inspector.send(Trace(ago=9).span(root_kind, {"tellwhy.account_id": "ann"}))
    assert inspector.dark() == {}


@pytest.mark.parametrize(
    ("url", "call"),
    [
        ("https://a.example/openai/deployments/big/chat/completions?v=1", ("chat", "big")),
        (
            "https://a.example/v1beta/models/g-2.5:streamGenerateContent?key=a1B2c3D4a1B2c3D4a1B2",
            ("generate_content", "g-2.5"),
        ),
        ("https://a.example/model/c-v1%3A0/converse-stream", ("chat", "c-v1:0")),
        ("https://user:secret@a.example/api/v1/messages", ("chat", None)),
        ("https://a.example/v3/messages", None),
    ],
)
def test_an_http_clients_span_is_a_call_by_its_path(inspector, url, call):
    inspector.send(Trace().call(None, 503, {"url.full": url}))
    found = [(one.connection, one.operation, one.model) for one in inspector.records()]
    assert found == ([("a.example", *call)] if call else [])


def test_another_apis_error_is_not_read_as_a_providers(inspector):
    trace = Trace()
    server = trace.server(402, {"user.id": "ann"}, path="/checkout")
    payments = {"url.full": "https://pay.example/v1/charges"}
    inspector.send(
        server, trace.call(server, 402, payments, raised=("Error", "Insufficient funds"))
    )
    assert inspector.records() == []


def test_the_config_says_where_the_ids_are_and_adds_rules(configured):
    inspector = configured(
        ingest={"request_id_attributes": ["job"], "account_attributes": ["mail", "tenant"]},
        diagnosis={"rules": [{"name": "ours", "reason": "no_balance", "says": ["wallet is dry"]}]},
    )
    trace = Trace()
    server = trace.server(502, {"job": ["Job-1"], "mail": "ann@example.com", "tenant": 42})
    inspector.send(server, trace.call(server, 400, raised=("Error", "The wallet is dry.")))
    story = inspector.explain("Job-1")
    assert (story.account_id, story.reason) == ("42", "no_balance")


def test_spans_and_lines_with_no_record_are_explained_in_the_same_way(inspector):
    probe = Trace().server(503, {"tellwhy.request_id": "r-probe"}, path="/healthz", raised=NO_DB)
    fields = {"request_id": "r-line", "code": "rate_limited"}
    inspector.send(probe, log_record("Too many requests.", fields, severity=13))
    assert inspector.records() == []
    assert inspector.explain("r-probe").reason == "crash"
    line = inspector.explain("r-line")
    assert (line.code, line.sentence) == ("rate_limited", "Too many requests.")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=2,
) | st.sampled_from([*map(str, (*Code, *Cause)), "key_cap", 402, 200, 0.5, float("nan"), CAPPED])
READ = [
    *(value for name, value in vars(attributes).items() if name.isupper() and value),
    *("http.response.status_code", "http.request.method", "url.path", "error.message", "user.id"),
    *("gen_ai.request.model", "gen_ai.usage.input_tokens", "tellwhy.limit_usd"),
]


def test_attributes_of_any_type_give_a_record_that_can_be_explained(on_each_database):
    inspector, some = on_each_database, st.dictionaries(st.sampled_from(READ), VALUES, max_size=9)

    @settings(max_examples=30)
    @given(some, some, st.booleans())
    def check(outer, inner, error):
        trace = Trace()
        server = trace.span(2, outer, error=error)
        assert not inspector.send(server, trace.span(3, inner, parent=server)).rejected
        inspector.settle()

    check()
    stories = [story_of_record(inspector, record) for record in inspector.records()]
    assert {story.outcome for story in stories} >= {"failed", "succeeded"}


def story_of_record(inspector, record):
    with inspector.store.read() as db:
        return story_of_request(db, record.id)


def test_errors_that_differ_only_in_an_id_keep_their_own_words_and_rules(inspector, configured):
    ids = ["org-4Fq81LmZ0aXc72PdT5sKe9Wb", "org-9Hd27RnY3bVe05QfU8tLc1Xa"]
    rule = {"name": "closed-org", "reason": "account_blocked", "says": [ids[1]]}
    for receiver in (inspector, configured(diagnosis={"rules": [rule]})):
        for one in ids:
            trace = Trace()
            server = trace.server(502)
            receiver.send(server, trace.call(server, 429, raised=("Error", f"Slow down, {one}")))
    assert [(one.reason, one.detail.split()[-1]) for one in inspector.records()] == [
        *(("throttled", ids[0]), ("throttled", ids[1])),
        *(("throttled", ids[0]), ("account_blocked", ids[1])),
    ]


@pytest.mark.parametrize(
    ("message", "says"),
    [
        ("Error code: 418 - Ei käy", ["Ei käy"]),
        ("418 Ei käy", ["Ei käy"]),
        ("Error code: 418", None),
        ("", None),
    ],
)
def test_a_proposed_rule_holds_only_the_providers_own_words(inspector, message, says):
    trace = Trace()
    server = trace.server(502)
    inspector.send(server, trace.call(server, 418, raised=("openai.APIStatusError", message)))
    (guess,) = list_unrecognised(inspector.store)
    (rule,) = tomllib.loads(guess.rule)["diagnosis"]["rules"]
    assert (rule["statuses"], rule.get("says")) == ([418], says)
