"""What a diagnosis says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.reasons import Reason


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Why an upstream's answer is a failure.

    `retry_after` is the upstream's own hint in seconds, not clamped. `detail` is one scrubbed line
    for the operator, and `rule` names the rule that decided. `facts` is all that a customer may be
    shown: `tokens` and `limit` as numbers, and the name of their own `parameter`.

    `basis` says what it rests on: a structured `field`, `wording`, or the `status` alone, which
    is a guess. It is None where no error was read, as when a connection is refused.
    `only_wording` is true when neither the status nor a structured code gives the same cause, so
    that it could be a caller's own words, repeated. `relayed` is true when the upstream is itself
    a gateway and passes on an error from behind it. `quote` is the provider's own message, only
    where the request itself is wrong: scrubbed, and without links, account ids, the caller's
    prompt or a relay's wrapping. `transport_code`, such as `ECONNREFUSED`, names a network failure.
    """

    cause: Cause
    reason: Reason
    scope: Scope
    retry_after: float | None
    detail: str
    rule: str
    facts: Mapping[str, int | str] = field(default_factory=dict, hash=False)
    basis: Literal["field", "wording", "status"] | None = None
    relayed: bool = False
    quote: str | None = None
    only_wording: bool = False
    transport_code: str | None = None
