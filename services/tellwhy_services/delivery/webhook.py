"""One POST for each event, signed by the Standard Webhooks scheme."""

import base64
import hmac
import json
import time
from collections.abc import Sequence

from tellwhy import register_secret
from tellwhy_services.delivery.http import (
    REFUSING_STATUSES,
    Endpoint,
    SinkRequest,
    SinkResponse,
    refusal_of,
)
from tellwhy_services.delivery.sink import Refusals, Sink
from tellwhy_services.errors import SetupError
from tellwhy_services.keys import value_from_env
from tellwhy_services.store.events import WireEvent


def signing_keys(variable: str) -> list[bytes]:
    """The variable holds one secret, or during a rotation several, with spaces between."""
    keys = []
    for secret in value_from_env(variable).split():
        register_secret(encoded := secret.removeprefix("whsec_"))
        try:
            key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            key = b""
        if not key:
            raise SetupError(
                f"The environment variable {variable} must hold whsec_ and then base64. "
                'Make one with: echo "whsec_$(openssl rand -base64 32)"'
            )
        keys.append(key)
    return keys


class WebhookSink(Sink):
    def __init__(self, endpoint: Endpoint, keys: Sequence[bytes], concurrency: int = 1) -> None:
        self.batch_size = concurrency
        self._endpoint = endpoint
        self._keys = keys

    def send(self, events: Sequence[WireEvent]) -> Refusals:
        outcomes = self._endpoint.call_together([self._signed(event) for event in events])
        taken = [isinstance(one, SinkResponse) and one.is_success for one in outcomes]
        refusals = {}
        for event, outcome, is_taken in zip(events, outcomes, taken, strict=True):
            if isinstance(outcome, SinkResponse) and outcome.status in REFUSING_STATUSES:
                refusals[event["id"]] = refusal_of(outcome.status, outcome.text)
            elif not is_taken:
                failure = outcome.error() if isinstance(outcome, SinkResponse) else outcome
                failure.delivered = taken.index(False)
                raise failure
        return refusals

    def probe(self) -> str:
        return self._endpoint.probe()

    def close(self) -> None:
        self._endpoint.close()

    def _signed(self, event: WireEvent) -> SinkRequest:
        body = json.dumps(event, separators=(",", ":")).encode()
        now = str(int(time.time()))
        signed = f"{event['id']}.{now}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
        headers = {
            "webhook-id": event["id"],
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{digest.decode()}" for digest in digests),
        }
        return SinkRequest(body, headers)
