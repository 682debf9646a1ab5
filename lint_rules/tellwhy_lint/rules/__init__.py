"""The rules, one to a file."""

from tellwhy_lint.rules import (
    dropped_error_body,
    hygiene,
    log_and_raise,
    no_502,
    raw_error_response,
    secret_in_telemetry,
    serialized_error,
    swallowed_error,
    tier_import,
    unapproved_link,
    upstream_detail_leak,
)

_RULES = (
    *(no_502.RULE, raw_error_response.RULE, tier_import.RULE, secret_in_telemetry.RULE),
    *(upstream_detail_leak.RULE, serialized_error.RULE, unapproved_link.RULE, log_and_raise.RULE),
    *(swallowed_error.RULE, dropped_error_body.RULE, *hygiene.RULES),
)
RULES = {rule.code: rule for rule in _RULES}
