import pytest

from tellwhy import Cause, Code, Reason, Scope, _internal
from tellwhy._errors.catalogue import ENTRIES
from tellwhy._errors.reasons import REASONS, GatewayReason, summarise, what_to_check, whose_fault


@pytest.mark.parametrize("reason", REASONS.values())
def test_no_row_lacks_a_part(reason):
    code = ENTRIES[reason.entry].code

    assert isinstance(reason.scope, Scope)
    assert reason.fault in ("customer", "operator", "upstream")
    assert summarise(reason.value, None) == reason.summary != ""
    assert what_to_check(reason.value).endswith(".")
    # Only a caller who was never let in has no cause: no upstream was asked.
    assert (reason.cause is None) == (code in (Code.KEY_INVALID, Code.SUBSCRIPTION_INACTIVE))
    assert (reason.cause is Cause.REQUEST) == (code is Code.BAD_REQUEST)


def test_no_two_reasons_share_a_name():
    assert len(REASONS) == len(Reason) + len(GatewayReason)


@pytest.mark.parametrize(
    ("code", "reason", "transport_code", "fault"),
    [
        ("allowance_exhausted", "key_cap", None, "customer"),
        ("upstream_unavailable", "key_cap", None, "operator"),
        ("rate_limited", "account_rate_limit", None, "customer"),
        ("rate_limited", "throttled", None, "upstream"),
        ("upstream_unavailable", "unreachable", "ENOTFOUND", "operator"),
        ("upstream_unavailable", "unreachable", "CERT_HAS_EXPIRED", "upstream"),
        (None, None, None, None),
    ],
)
def test_whose_fault_it_is(code, reason, transport_code, fault):
    assert whose_fault(code, None, reason, transport_code) == fault


def test_every_internal_name_loads():
    assert [name for name in _internal._MODULE_OF if not hasattr(_internal, name)] == []
