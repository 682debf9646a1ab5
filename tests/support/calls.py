"""Records of one model call each, as every way in makes them."""

import itertools
import random

from tellwhy._internal import Call, Evidence, RequestRecord, judge

_numbers = itertools.count()


def called(at, account="a", reason=None, *, model="big", connection="main", **more):
    """`reason` is None for a success, and `hang` for a call that its caller gave up on."""
    took, own_key = more.pop("took", 30 if reason == "hang" else 0), more.get("own_key", False)
    operation, verdict = more.setdefault("operation", "chat"), None
    place = {"connection": connection, "model": model, "operation": operation, "own_key": own_key}
    if reason == "hang":
        call = Call(at, took, "abandoned", silent_s=took, **place)
    elif reason:
        verdict = judge(Evidence("provider", reason=reason, key="own" if own_key else "shared"))
        call = Call(at, took, "failed", verdict=verdict, **place)
    else:
        sizes = {name: more.get(name) for name in ("input_tokens", "output_tokens")}
        stream = more.get("stream", True)
        call = Call(
            at, took, stream=stream, first_output_s=took if stream else None, **place | sizes
        )
    fields = RequestRecord.verdict_fields(verdict) if verdict else {}
    fields |= {"connection": connection, "model": model, "cancelled": reason == "hang"}
    fields |= {"account_id": account, "calls": (call,), "id": f"r{next(_numbers)}"}
    return RequestRecord(time=at, duration_s=took, **fields | more)


def refused(at, reason, account="a", **more):
    """By a gateway, with no call."""
    fields = RequestRecord.verdict_fields(judge(Evidence("admission", reason=reason)))
    fields |= {"account_id": account, "operation": "chat"}
    return RequestRecord(f"r{next(_numbers)}", at, **fields | more)


def traffic(start, end, per_minute, *, accounts=20, share=0, reason="server_error", seed=0, **more):
    """Steady calls, of which `share` fail for `reason`. With no `accounts`, they name none."""
    chance, took = random.Random(f"{seed} {start}"), more.pop("took", 0.5)
    return [
        called(
            start + number * 60 / per_minute,
            f"account-{chance.randrange(accounts)}" if accounts else None,
            reason if chance.random() < share else None,
            took=took * chance.lognormvariate(0, 0.3),
            **more,
        )
        for number in range(round((end - start) / 60 * per_minute))
    ]
