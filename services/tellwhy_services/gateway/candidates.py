"""Which connections may take a request, and on whose key. There is no I/O here."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tellwhy import Reason
from tellwhy._internal import GatewayReason
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.callers import Identity
from tellwhy_services.gateway.ownership import unknown_id
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.gateway.request import ClientRequest
from tellwhy_services.gateway.upstream import Upstream
from tellwhy_services.store import encryption
from tellwhy_services.store.responses import Owner

_decrypt = lru_cache(maxsize=1 << 17)(encryption.decrypt)


class Access(NamedTuple):
    """The connections that a caller may use, in the config's order. `own` takes its `own_key`."""

    upstreams: Sequence[Upstream]
    own: Upstream | None = None
    own_key: str | None = None


def access_of(identity: Identity, upstreams: Mapping[str, Upstream]) -> Access:
    """A forwarded key or an own key never buys the use of a shared key, unless that is granted."""
    if identity.is_forwarded:
        return Access([one for one in upstreams.values() if one.section.forward_keys])
    account = identity.account
    if not (account and account.connection and account.sealed_upstream_key):
        return Access([one for one in upstreams.values() if one.has_shared_key])
    if (own := upstreams.get(account.connection)) is None:
        detail = f'the account\'s key is for "{account.connection}", which the config lacks'
        raise refusal(GatewayReason.UNKNOWN_CONNECTION, detail)
    try:
        own_key = _decrypt(account.sealed_upstream_key)
    except SetupError as error:
        raise refusal(GatewayReason.UNREADABLE_UPSTREAM_KEY, str(error)) from None
    if not account.allow_shared_keys:
        return Access([own], own, own_key)
    usable = [one for one in upstreams.values() if one.has_shared_key or one is own]
    return Access(usable, own, own_key)


def for_request(access: Access, request: ClientRequest, holder: Owner | None = None) -> Access:
    """Those that list its model and speak its protocol. `holder` keeps what the request names."""
    model, protocol = request.model, request.route.protocol
    serving = [one for one in access.upstreams if model is None or one.section.serves(model)]
    if not serving:
        detail = "no connection lists this model"
        if access.own:
            detail = "no connection that is open to this account, with its own key, lists the model"
        raise refusal(Reason.UNKNOWN_MODEL, detail)
    # A backup would get around the own key's cap, so the own connection has none.
    is_own = access.own in serving and (model or not holder or holder.own_key or len(serving) == 1)
    if is_own:
        serving = [one for one in serving if one is access.own]
    if not (speaking := [one for one in serving if one.section.speaks(protocol)]):
        detail = f"no connection that lists this model speaks {protocol.name}"
        raise refusal(Reason.UNKNOWN_MODEL, detail)
    return Access(speaking, access.own, access.own_key) if is_own else Access(speaking)


def for_follow_up(access: Access, request: ClientRequest, owners: Mapping[str, Owner]) -> Access:
    """The same for a request that names stored state, or holds what one connection can read."""
    references = request.references
    held_id = next((one for one in references.ids if one in owners), "")
    found = for_request(access, request, holder := owners.get(held_id))
    usable = found.upstreams
    if holder and not (usable := [one for one in usable if one.name == holder.connection]):
        why = f'it is kept at "{holder.connection}", which cannot serve this'
        # Another model helps only while the account can still reach that connection.
        if request.model and any(one.name == holder.connection for one in access.upstreams):
            raise unknown_id(references, held_id, why, Reason.UNKNOWN_MODEL)
        raise unknown_id(references, held_id, why)
    # What an account made elsewhere with its own key is its own business.
    for stored_id in () if found.own_key else references.ids:
        if stored_id not in owners:
            if not (usable := [one for one in usable if one.section.shares(stored_id)]):
                why = "the account did not make it through us, and shared_ids does not list it"
                raise unknown_id(references, stored_id, why)
    # Repeated content stays where it was made, unless the caller has turned to another model.
    repeated = [references.encrypted or "", *references.bare_items[::-1], *references.labels[::-1]]
    if maker := next((owners[one].connection for one in repeated if one in owners), None):
        usable = [one for one in usable if one.name == maker] or usable
    elif references.encrypted:
        # It dates from before the caller came through us.
        usable = usable[:1]
    return found._replace(upstreams=usable)
