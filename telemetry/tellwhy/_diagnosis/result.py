"""What a diagnosis says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.reasons import Reason

Basis = Literal["field", "wording", "status", "conflict"]
GUESSES = ("status", "conflict")


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Why an upstream's answer is a failure.

    `retry_after` is the upstream's own hint in seconds, not clamped. `detail` is one scrubbed line
    for the operator, and `rule` names the rule that decided. `facts` is all that a customer may be
    shown: `tokens` and `limit` as numbers, and the name of their own `parameter`.

    `basis` says what it rests on: a structured `field`, `wording`, the `status` alone, or signs
    that are in `conflict`. The last two are guesses. It is None where no error was read, as when a
    connection is refused; `transport_code`, such as `ECONNREFUSED`, then names the failure.
    `relayed` is true when the upstream is itself a gateway and passes on an error from behind it,
    and `status` is the innermost one that the error gives. `quote` is the provider's own message,
    only where the request itself is wrong: scrubbed, and without links, the operator's account,
    deployment or region, the caller's prompt or a relay's wrapping.
    """

    cause: Cause
    reason: Reason
    scope: Scope
    retry_after: float | None
    detail: str
    rule: str
    facts: Mapping[str, int | str] = field(default_factory=dict, hash=False)
    basis: Basis | None = None
    relayed: bool = False
    quote: str | None = None
    transport_code: str | None = None
    status: int | None = None
    # The part of the error by which the caller's SDK repairs its request.
    details: Mapping[str, object] | None = field(default=None, hash=False)

    @property
    def is_guess(self) -> bool:
        return self.basis in GUESSES
