"""Which advice fits a failure, by who made the call and whose key it had."""

from tellwhy import Cause, Code, Reason
from tellwhy._internal import REASONS
from tellwhy_services.advice import summarise, what_to_check
from tellwhy_services.queries.views import Story
from tellwhy_services.settings import Settings

_OF_A_KEY = (Cause.QUOTA, Cause.CREDENTIAL)
_ANY_SERVICE = "the service"


def summary(
    code: str | None, cause: str | None, reason: str | None, transport_code: str | None = None
) -> str:
    # Only a forwarded key's refusal is told to the customer as `key_invalid`.
    if code == Code.KEY_INVALID and cause == Cause.CREDENTIAL and reason:
        return "The gateway behind ours refuses the caller's key"
    return summarise(reason, cause, transport_code)


def for_request(story: Story) -> str | None:
    """For one that failed."""
    is_ours = story.verdict_from == "gateway"
    if story.forwarded_key and story.cause in _OF_A_KEY:
        return _for_forwarded_key(story.code, story.reason, story.connection)
    is_allowance = story.code == Code.ALLOWANCE_EXHAUSTED and story.reason in (Reason.KEY_CAP, None)
    if is_allowance and not (is_ours or story.own_key):
        return "To give the account more, raise its key's limit where that is enforced."
    # A backtick would end the command early, and a dash would begin an option.
    name = story.account_name
    is_plain = name and "`" not in name and not name.startswith("-")
    return what_to_check(
        Reason.KEY_CAP if is_allowance else story.reason,
        story.transport_code,
        # A quota that is the operator's fault is not the limit of the account's own key.
        own_key=story.own_key and (story.cause != Cause.QUOTA or story.fault == "customer"),
        connection=story.connection,
        account=name if is_plain else story.account_id,
        service=None if is_ours else story.service or _ANY_SERVICE,
    )


def for_connection(
    settings: Settings, name: str | None, reason: str | None, transport_code: str | None
) -> str | None:
    """A connection that the config does not have is known from other services' spans."""
    connection = next((one for one in settings.connections if one.name == name), None)
    if connection is None:
        return for_service(None, reason, transport_code)
    known = REASONS.get(reason or "")
    if connection.forward_keys and not connection.api_key_env:
        if known and known.cause in _OF_A_KEY:
            return _for_forwarded_key(Code.UPSTREAM_UNAVAILABLE, reason, name)
    return what_to_check(reason, transport_code, connection=name)


def for_service(service: str | None, reason: str | None, transport_code: str | None) -> str | None:
    return what_to_check(reason, transport_code, service=service or _ANY_SERVICE)


def _for_forwarded_key(code: str | None, reason: str | None, connection: str | None) -> str:
    gateway = f"the gateway behind connection {connection}"
    if code == Code.KEY_INVALID:
        return (
            f"The caller's key is mistyped, expired, blocked or revoked. Look it up in {gateway}."
        )
    if code == Code.ALLOWANCE_EXHAUSTED:
        return f"To give the account more, raise its key's budget in {gateway}."
    if code == Code.BAD_REQUEST:
        return f"Check which models the caller's key may use, in {gateway}."
    if reason == Reason.SHARED_BUDGET:
        return f"Raise that budget in {gateway}. It is not one customer's."
    check = what_to_check(reason, service="that gateway") or ""
    return f"This comes from the provider, through {gateway}. {check}".strip()
