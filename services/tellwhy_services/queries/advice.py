"""What the operator is told of a failure, for the way in by which it came.

A reason's own words assume that our gateway called a provider. They mislead where the upstream is
the operator's other gateway, and where another service made the call.
"""

import re
import shlex

from tellwhy import Cause, Code, Reason
from tellwhy._internal import REASONS, GatewayReason, summarise, what_to_check
from tellwhy_services.queries.views import AccountName, Story
from tellwhy_services.settings import Settings

_OF_A_KEY = (Cause.QUOTA, Cause.CREDENTIAL)
_OF_OUR_GATEWAY = re.compile(r"`tellwhy|base_url|api_key_env|gateway|(?:a|second|the) connections?")
_FOR_ANY_SERVICE: dict[str | None, str] = {
    Cause.RATE: "It passes. If it keeps coming, ask the provider for a higher limit.",
    Cause.CREDENTIAL: "Check the key with which {} calls the provider.",
    Cause.REQUEST: "Read the detail. If every request gets this, check what {} sends, and where.",
    Cause.OUTAGE: "Check the provider's status page, the address that {} calls, and the network.",
}


def summary(
    code: str | None, cause: str | None, reason: str | None, transport_code: str | None = None
) -> str:
    # A provider's refusal of a key is the customer's only if that key was theirs, and forwarded.
    if code == Code.KEY_INVALID and cause == Cause.CREDENTIAL and reason:
        return "The gateway behind ours refuses the caller's key"
    return summarise(reason, cause, transport_code)


def for_request(story: Story) -> str | None:
    """For one that failed."""
    if story.verdict_from == "spans":
        text = for_service(story.service, story.reason, story.transport_code)
        if story.code == Code.ALLOWANCE_EXHAUSTED and story.reason in (Reason.KEY_CAP, None):
            where = "at the provider" if story.own_key else "where that is enforced"
            text = f"To give the account more, raise its key's limit {where}."
    elif story.forwarded_key and story.cause in _OF_A_KEY:
        text = _for_forwarded_key(story.code, story.reason, story.connection)
    else:
        # A limit that was not told as the account's allowance is not that of its own key.
        is_ours = story.cause == Cause.QUOTA and story.code != Code.ALLOWANCE_EXHAUSTED
        own_key = story.own_key and not is_ours
        text = what_to_check(story.reason, story.transport_code, own_key=own_key)
    account = AccountName(story.account_id, story.account_name) if story.account_id else None
    return with_names(text, account, story.connection if story.verdict_from == "gateway" else None)


def for_connection(
    settings: Settings, name: str | None, reason: str | None, transport_code: str | None
) -> str | None:
    text = what_to_check(reason, transport_code)
    connection = next((one for one in settings.connections if one.name == name), None)
    if connection and connection.forward_keys and not connection.api_key_env:
        if _cause_of(reason) in _OF_A_KEY:
            text = _for_forwarded_key(Code.UPSTREAM_UNAVAILABLE, reason, name)
    return with_names(text, None, name)


def for_service(service: str | None, reason: str | None, transport_code: str | None) -> str | None:
    if isinstance(known := REASONS.get(reason or ""), GatewayReason):
        return known.advice if known is GatewayReason.CRASH else None
    text = what_to_check(reason, transport_code)
    if text and _OF_OUR_GATEWAY.search(text):
        return _FOR_ANY_SERVICE[_cause_of(reason) or Cause.OUTAGE].format(service or "the service")
    return text


def _for_forwarded_key(code: str | None, reason: str | None, connection: str | None) -> str:
    gateway = f"the gateway behind connection {connection}"
    if code == Code.KEY_INVALID:
        return f"The caller's key is mistyped, expired or revoked. Look it up in {gateway}."
    if code == Code.ALLOWANCE_EXHAUSTED:
        return f"To give the account more, raise its key's budget in {gateway}."
    if code == Code.BAD_REQUEST:
        return f"Check which models the caller's key may use, in {gateway}."
    check = for_service("that gateway", reason, None) or ""
    return f"This comes from the provider, through {gateway}. {check}".strip()


def _cause_of(reason: str | None) -> Cause | None:
    known = REASONS.get(reason or "")
    return known.cause if known else None


def with_names(text: str | None, account: AccountName | None, connection: str | None) -> str | None:
    """A reason's advice, about this account and connection. Commands stay in backticks."""
    if text is None:
        return None
    filled = {"VARIABLE": "NEW_UPSTREAM_KEY"}
    if "VARIABLE" in text:
        text += " Put the new key in the variable NEW_UPSTREAM_KEY first."
    if account:
        # A backtick would end the command early, and a dash would begin an option.
        plain = account.name and "`" not in account.name and not account.name.startswith("-")
        label = str(account.name) if plain else account.id
        filled |= {
            "ACCOUNT": shlex.quote(label),
            "accounts rotate`": f"accounts rotate {shlex.quote(label)}`",
            "give the account": f"give {label}",
            "this account's": f"{label}'s",
        }
    if connection and "connections'" not in text:
        for key in ("base_url", "api_key_env"):
            filled[f"the connection's {key}"] = filled[key] = (
                f"the {key} of connection {connection}"
            )
    return re.sub("|".join(map(re.escape, filled)), lambda found: filled[found[0]], text)
