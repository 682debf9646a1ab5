"""What one call must not do to another."""

import pytest

from tellwhy import diagnose
from tellwhy.testing import Reply
from tellwhy_services.gateway.cooldown import FailedCall, cooled
from tellwhy_services.store.health import Health
from tests.support.gateway import connection

CANNOT_AFFORD = Reply.error(402, "This request requires more credits, or fewer max_tokens.")


@pytest.mark.parametrize("reply", [Reply.context_too_long(), CANNOT_AFFORD])
def test_a_failure_of_one_request_leaves_the_only_connection_open(gateway, upstream, reply):
    upstream.script(reply, Reply.completion())
    assert gateway.chat(gateway.key).is_error
    assert gateway.troubles() == []
    assert gateway.chat(gateway.key).status_code == 200


def test_the_operators_low_balance_is_not_the_customers_allowance(start, upstream):
    gateway = start(connection("main", upstream.url, "shared_balance = true"))
    upstream.script(CANNOT_AFFORD)
    assert gateway.chat(gateway.add_account(upstream_key="fake-own-key-0002")[1]).status_code == 503


def test_one_calls_cookie_never_rides_on_another(start, upstream):
    # A client keeps cookies for a name, but not for a bare address.
    gateway = start(connection("main", upstream.url.replace("127.0.0.1", "localhost")))
    upstream.script(Reply(200, Reply.completion().body, {"set-cookie": "session=ann"}))
    assert "set-cookie" not in gateway.chat(gateway.key).headers
    gateway.chat(gateway.key)
    assert "cookie" not in upstream.requests[1].headers


def test_a_short_block_never_replaces_a_long_one():
    weekly, dead = (
        FailedCall(found := diagnose(403, said), found.reason, "response", 0)
        for said in ("Key limit exceeded (weekly limit)", "User not found.")
    )
    capped = cooled(weekly, Health("main"), now=1)
    assert cooled(dead, capped, now=2) == capped
