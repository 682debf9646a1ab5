"""The gateway's plain spans are stored as the SDK's would have been."""

from tellwhy.testing import Reply

VARYING = ("request_id", "response.id", "first_chunk", "account_id", "key_id", "error.sentence")


def test_a_span_is_the_same_with_and_without_the_sdk(start, upstream, monkeypatch):
    def spans_of(gateway):
        headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00"}
        found = []
        for reply in (Reply.streamed_completion(), Reply.error(500, f"Bad key {gateway.key}")):
            upstream.script(reply)
            answer = gateway.chat(gateway.key, headers, stream=True, model=gateway.key)
            spans = gateway.story(answer)[1]
            assert spans["client"].parent_id == spans["server"].span_id
            assert gateway.key not in str(spans)
            for span in (spans["server"], spans["client"]):
                names = {n: None if n.endswith(VARYING) else v for n, v in span.attributes.items()}
                found.append((span.name, span.service, span.trace_id, span.status, names))
        return type(gateway.gateway._app.tracer), found

    plain_tracer, plain = spans_of(start())
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    sdk_tracer, by_sdk = spans_of(start())

    assert plain == by_sdk
    assert plain_tracer is not sdk_tracer
