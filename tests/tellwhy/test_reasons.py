import pytest

from tellwhy import Cause, Code, Reason, Scope, _internal
from tellwhy._errors.catalogue import ENTRIES
from tellwhy._errors.reasons import REASONS, GatewayReason


@pytest.mark.parametrize("reason", REASONS.values())
def test_no_row_lacks_a_part(reason):
    code = ENTRIES[reason.entry].code

    assert isinstance(reason.scope, Scope)
    assert reason.fault in ("customer", "operator", "upstream")
    assert reason.summary
    # Only a caller who was never let in has no cause: no upstream was asked.
    assert (reason.cause is None) == (code in (Code.KEY_INVALID, Code.SUBSCRIPTION_INACTIVE))
    assert (reason.cause is Cause.REQUEST) == (code is Code.BAD_REQUEST)


def test_no_two_reasons_share_a_name():
    assert len(REASONS) == len(Reason) + len(GatewayReason)


def test_every_internal_name_loads():
    assert [name for name in _internal._MODULE_OF if not hasattr(_internal, name)] == []
