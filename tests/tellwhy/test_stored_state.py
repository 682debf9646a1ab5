"""Every place in the stock SDKs' request types that can name stored state is looked at."""

import json
import re
import tracemalloc
import typing
from collections.abc import Iterable

import pytest
import typing_extensions
from anthropic.types.beta import message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from tellwhy import diagnose
from tellwhy._protocols import PROTOCOLS

REQUESTS = {
    "/v1/responses": response_create_params.ResponseCreateParamsNonStreaming,
    "/v1/chat/completions": completion_create_params.CompletionCreateParamsNonStreaming,
    "/v1/messages": message_create_params.MessageCreateParamsNonStreaming,
}
NAMES_AN_ID = re.compile(r"(?:^|[._])(?:ids?|container|conversation)$")
# Ids that only tie the parts of one request together, or that the provider does not look up.
HARMLESS = re.compile(
    r"(?:call|caller|tool|tool_use|tab|download|user|connector|continuation|approval_request)_id$"
    r"|\.(?:annotations|results|tool_calls|\w+_safety_checks)\.|^\.messages\.content\.id$"
    r"|^\.(?:user_profile|workspace)_id$"
)


def places(kind, seen=()):
    """For each text in the type, its path and a value that has "ID" just there."""
    if kind is str:
        yield "", "ID"
    elif typing_extensions.is_typeddict(kind):
        for name, inner in (
            typing_extensions.get_type_hints(kind).items() if kind not in seen else ()
        ):
            for path, value in places(inner, (*seen, kind)):
                yield f".{name}{path}", {name: value}
    elif (origin := typing.get_origin(kind)) is dict:
        yield from ((path, {"any": one}) for path, one in places(typing.get_args(kind)[1], seen))
    elif origin is not typing.Literal:
        is_list = isinstance(origin, type) and issubclass(origin, Iterable)
        for inner in typing.get_args(kind):
            yield from ((path, [one] if is_list else one) for path, one in places(inner, seen))


def read(path, body):
    route, _ = PROTOCOLS.find_route("POST", path)
    return route.protocol.read_request(route, body)


@pytest.mark.parametrize("path", REQUESTS)
def test_no_id_in_a_request_goes_unseen(path):
    named = [
        (place, value)
        for place, value in places(REQUESTS[path])
        if NAMES_AN_ID.search(place) and not HARMLESS.search(place)
    ]

    found = [(place, read(path, json.dumps(value).encode()).references) for place, value in named]
    unseen = {place for place, one in found if "ID" not in (*one.ids, *one.bare_items, *one.labels)}

    assert len(named) >= 3
    assert unseen == set()


def test_free_form_json_and_built_in_names_are_not_taken_for_ids():
    schema = {"properties": {"file_id": {"id": "a"}}, "container": "b"}
    asked = {
        "messages": [{"content": [{"type": "tool_use", "input": schema}]}],
        "tools": [{"input_schema": schema, "parameters": schema}],
        "metadata": {"file_id": "c"},
        "audio": {"voice": "alloy"},
        "container": {"skills": [{"type": "anthropic", "skill_id": "pptx"}]},
    }

    assert [read(path, json.dumps(asked).encode()).references.ids for path in REQUESTS] == [[]] * 3


def test_a_request_of_millions_of_values_is_refused_and_one_of_much_text_is_not():
    with pytest.raises(OverflowError):
        read("/v1/messages", b'{"model": "m", "messages": [%b{}]}' % (b"{}," * 300_000))
    assert read("/v1/messages", b'{"model": "m", "system": "%b"}' % (b'{[\\",' * 300_000)).model


@pytest.mark.parametrize(
    ("answer", "is_good"),
    [
        (b'{"choices": [%b]}', False),
        (b'{"content": [{"text": "Hi."}, %b], "x": NaN}', True),
        (b'{"output": [%b], "status": "completed", "usage": {"output_tokens": 1}}', True),
        (b'{"output": [%b], "status": "failed", "error": {"message": "No."}}', False),
        (b'data: {"type": "response.completed", "response": {"output": [%b]}}\n\n', False),
    ],
)
def test_a_flood_of_empty_items_are_judged_without_being_built(answer, is_good):
    body = answer % (b"{}," * 300_000 + b"{}")

    tracemalloc.start()
    try:
        found = diagnose(200, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (found is None) is is_good
    # Built, they would take 24 times the room of their text.
    assert peak < 12 * len(body)
