"""A provider for `ScriptedUpstream` that answers by the model's name."""

import itertools
import json

from tellwhy.testing import Reply

PROMPT = "My diary says that the heron ate zucchini at dawn"
COMPLETION = "Dear diary, the walrus sang at dusk"
CANARIES = (b"zucchini", b"walrus")
NO_QUOTA = Reply.json(
    429,
    {
        "error": {
            "message": "You exceeded your current quota, please check your plan and billing "
            "details.",
            "type": "insufficient_quota",
            "param": None,
            "code": "insufficient_quota",
        }
    },
)
USAGE = {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14}
_flaky_calls = itertools.count()


def answer(request):
    asked, route = request.json(), request.path
    model = asked["model"]
    if model == "broke":
        return NO_QUOTA
    if model == "lost":
        return Reply(404)
    if model == "parrot":
        said = asked["messages"][-1]["content"]
        return Reply.json(400, {"error": {"message": f"Invalid value: {said}", "code": said}})
    if model == "cut":
        return Reply.stream(Reply.chunk("Dear"), 0.01, f"data: {NO_QUOTA.body}\n\n")
    if model == "flaky" and next(_flaky_calls) % 2 == 0:
        return Reply.error(503, "The model is overloaded.", {"retry-after-ms": "1"})
    if not route.endswith("/chat/completions"):
        return Reply.completion(COMPLETION, route=route)
    if not asked.get("stream"):
        whole = json.loads(Reply.completion(COMPLETION).body)
        return Reply.json(200, whole | {"model": model, "usage": USAGE})
    last = json.loads(Reply.chunk("", "stop").removeprefix("data: ")) | {"usage": USAGE}
    events = Reply.chunk(COMPLETION), f"data: {json.dumps(last)}\n\n", "data: [DONE]\n\n"
    return Reply.stream(0.05, *(event.replace("test-model", model) for event in events))
