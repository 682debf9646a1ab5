"""Python written against release 0714d3e still runs. Names and arguments may only be added."""

import inspect
from importlib import import_module
from importlib.metadata import entry_points
from operator import attrgetter

import pytest

import tellwhy
from tellwhy.testing import Reply

# Each signature as that release had it. `...` stands for a default that is no plain value.
SIGNATURES = {
    "tellwhy": """
        Catalogue(*, name=None, dashboard_url=None, support_url=None, overrides=None)
        Catalogue.word(self, entry, facts=None)
        Diagnosis(cause, reason, scope, retry_after, detail, rule, facts=...)
        Event()
        Failure(code, message=None, action=None, url=None, *, request_id=None, retry_after=None)
        Failure(code, *, should_retry=None, cause=None, detail=None, status=None)
        Failure.envelope(self, *, fold_message=False)
        Failure.from_catalogue(entry, facts=None, *, retry_after=None, should_retry=None)
        Failure.from_catalogue(entry, *, cause=None, detail=None)
        Middleware(app, *, trust_request_id=False, catalogue=..., fold_message="sdk", untraced=())
        Rule(name, reason, *, statuses=(), codes=(), says=(), unless=(), scope=None)
        configure(service_name, *, span_exporters=(), span_processors=(), log_sinks=())
        configure(service_name, *, event_sinks=(), forward_request_id_to=())
        describe_failure(value, fallback="Provider error", max_length=100)
        diagnose(status, body, headers=None, *, rules=(), request=None)
        emit(event, *, account_id=None)
        error_response(failure, message=None, action=None, url=None)
        failure_from_response(status, body, headers=None, *, request=None)
        flush(timeout_s=5.0)
        register_pattern(regex)
        register_secret(value)
        request_id()
        scrub(text)
    """,
    "tellwhy.testing": """
        Received(method, path, headers, body)
        Received.json(self)
        Recording(spans=..., logs=..., events=...)
        Recording.assert_no_secrets(self, *secrets)
        Reply(status=200, body=b"", headers=..., ending="clean")
        Reply.capped_key()
        Reply.chunk(text, finish_reason=None)
        Reply.completion(text="Hello there.")
        Reply.context_too_long()
        Reply.dead_key()
        Reply.error(status, message, headers=None)
        Reply.json(status, document, headers=None)
        Reply.no_credit()
        Reply.overloaded()
        Reply.silent()
        Reply.stream(*pieces, ending="clean")
        Reply.streamed_completion(text="Hello there.")
        Reply.throttled(retry_after=1)
        ScriptedUpstream(port=0)
        ScriptedUpstream.script(self, *steps, key=None)
        record()
    """,
    "tellwhy_services.worker": """
        Answer(body, request_id)
        AsyncClient(base_url=None, api_key=None, model=None, home=None, *, timeout=630, sleep=...)
        AsyncClient.__aenter__(self)
        AsyncClient.aclose(self)
        AsyncClient.chat(self, messages, **parameters)
        AsyncClient.chat_stream(self, messages, **parameters)
        AsyncClient.embeddings(self, input, **parameters)
        Client(base_url=None, api_key=None, model=None, home=None, *, timeout=630, sleep=...)
        Client.__enter__(self)
        Client.chat(self, messages, **parameters)
        Client.chat_stream(self, messages, **parameters)
        Client.close(self)
        Client.embeddings(self, input, **parameters)
        with_warning(text="", *, home=None)
    """,
}
MEMBERS = {
    "Cause": "quota rate credential request outage",
    "Code": """allowance_exhausted key_invalid subscription_inactive rate_limited
        upstream_unavailable bad_request""",
    "Kind": "quota_exhausted auth_invalid rate_limit transient unrecoverable",
    "Reason": """no_balance key_cap daily_cap weekly_cap quota_spent throttled bad_key
        account_blocked region_blocked forbidden unparseable too_large context_too_long
        unknown_model content_refused invalid_parameter unknown_route bad_request overloaded
        timeout unreachable unusable_response broken_stream server_error""",
    "Scope": "request model key balance unknown",
}


def incompatibilities(released, current):
    """What a call that fits `released` could run into with `current`."""
    now = current.parameters
    by_position = [one.name for one in now.values() if one.kind is one.POSITIONAL_OR_KEYWORD]
    for position, old in enumerate(released.parameters.values()):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            if not any(one.kind is old.kind for one in now.values()):
                yield f"{old} is gone"
        elif old.name not in now or now[old.name].kind is old.POSITIONAL_ONLY:
            yield f"{old.name} is gone"
        elif old.kind is old.POSITIONAL_OR_KEYWORD and old.name not in by_position[position:][:1]:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and now[old.name].default is old.empty:
            yield f"{old.name} is now required"
        elif old.default not in (old.empty, ..., now[old.name].default):
            yield f"{old.name} has another default"
    for new in now.values():
        is_named = new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        if is_named and new.default is new.empty and new.name not in released.parameters:
            yield f"{new.name} is new and required"


def signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


@pytest.mark.parametrize("module_name", SIGNATURES)
def test_every_released_call_still_fits(module_name):
    module, broken = import_module(module_name), []
    for line in SIGNATURES[module_name].strip().splitlines():
        name, _, parameters = line.strip().removesuffix(")").partition("(")
        assert name.partition(".")[0] in module.__all__
        current = inspect.signature(attrgetter(name)(module))
        broken += [f"{name}: {why}" for why in incompatibilities(signature(parameters), current)]
    assert broken == []


@pytest.mark.parametrize(
    ("current", "fits"),
    [
        ("a, b=1, d=0, *, c=2, e=3", True),
        ("a, b=1, c=2", True),
        ("a, b=1", False),
        ("a, d=0, b=1, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, b, *, c=2", False),
        ("a, b=5, *, c=2", False),
        ("a, b=1, *, c=2, e", False),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(current, fits):
    found = list(incompatibilities(signature("a, b=1, *, c=2"), signature(current)))
    assert (not found) is fits


@pytest.mark.parametrize("name", MEMBERS)
def test_the_vocabulary_keeps_its_words(name):
    words = MEMBERS[name].split()
    assert [getattr(tellwhy, name)[word.upper()] for word in words] == words


def test_codes_keep_their_statuses_and_kinds():
    assert {code: (code.status, code.kind, code.kind.retryable) for code in tellwhy.Code} == {
        "allowance_exhausted": (402, "quota_exhausted", False),
        "key_invalid": (401, "auth_invalid", False),
        "subscription_inactive": (402, "auth_invalid", False),
        "rate_limited": (429, "rate_limit", True),
        "upstream_unavailable": (503, "transient", True),
        "bad_request": (400, "unrecoverable", False),
    }
    assert tellwhy.Cause.QUOTA.kind == "quota_exhausted"


def test_results_keep_their_attributes(upstream, tmp_path):
    worker = import_module("tellwhy_services.worker")
    body = '{"error": {"message": "Key limit exceeded"}}'
    upstream.script(Reply.completion("Hello."))
    with worker.Client(upstream.url, "fake-key-of-a-worker", "small", tmp_path) as client:
        answer = client.chat("Hi")
    assert isinstance(answer, worker.Answer)
    assert (answer.text, upstream.requests[0].key) == ("Hello.", "fake-key-of-a-worker")

    released = [
        (answer, "body request_id"),
        (upstream, "url requests abandoned"),
        (upstream.requests[0], "method path headers body"),
        (Reply.dead_key(), "status body headers ending"),
        (tellwhy.diagnose(403, body), "cause reason scope retry_after detail rule facts"),
        (tellwhy.Rule("a", tellwhy.Reason.KEY_CAP, says=["b"]), "name reason statuses codes says"),
        (
            tellwhy.failure_from_response(403, body),
            """code kind cause message action url request_id retry_after should_retry detail status
            sentence""",
        ),
    ]
    missing = [
        f"{type(value).__name__}.{name}"
        for value, names in released
        for name in names.split()
        if not hasattr(value, name)
    ]
    assert missing == []


def test_the_pytest_plugin_keeps_its_fixtures():
    (plugin,) = entry_points(group="pytest11", name="tellwhy")
    assert {"recorded", "scripted_upstream"} <= set(dir(plugin.load()))
