"""Accounts as support sees them: no key, and how their requests have gone."""

import time
from typing import Any, NamedTuple

from msgspec.structs import asdict
from sqlalchemy import select

from tellwhy._internal import printable
from tellwhy_services.errors import NotFound
from tellwhy_services.queries import views
from tellwhy_services.queries.dark import dark_accounts, last_served_at
from tellwhy_services.queries.names import accounts_named, sort_key
from tellwhy_services.queries.paging import Cursor
from tellwhy_services.queries.requests import page_of_requests
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Account, Accounts
from tellwhy_services.store.schema import accounts, requests

_RECENT = 30


class Listed(NamedTuple):
    """`account` is None for one that was removed, or that only received spans have named.

    `failing` is its streak, which may not have lasted long enough for `is_dark`, or have ended.
    """

    id: str
    account: views.Account | None
    failing: views.DarkAccount | None
    is_dark: bool
    upstream_key: str | None


class History(NamedTuple):
    who: Listed
    last_success_at: views.Moment | None
    requests: views.FailurePage


def shown(account: Account) -> dict[str, Any]:
    """The fields of `views.Account`."""
    keys = [views.AccountKey(**key.as_json()) for key in account.keys]
    return account.as_json() | {"keys": keys, "created_at": views.Moment(account.created_at)}


def list_accounts(
    settings: Settings, store: Store, part: str, after: str, limit: int
) -> views.AccountPage:
    """Only the gateway's own accounts, not those known from received spans."""
    with store.read() as db:
        named = [(sort_key(one.name), one.id) for one in accounts_named(db, part) if one.name]
    start = sort_key(after)
    later = [id_ for name, id_ in sorted(named) if name > start]
    page = sorted(_registered(settings, store, later[:limit]), key=lambda one: sort_key(one.name))
    return views.AccountPage(page, page[-1].name if page and later[limit:] else None, len(named))


def find_accounts(
    settings: Settings, store: Store, part: str, offset: int, limit: int
) -> tuple[list[Listed], int]:
    """One page of all who have `part` in their id or name, and their total."""
    with store.read() as db:
        found = accounts_named(db, part)
    return _listed(settings, store, [one.id for one in found[offset:][:limit]]), len(found)


def history_of(settings: Settings, store: Store, who: str, cursor: Cursor) -> History:
    try:
        account_id = Accounts(store, settings).find(who).id
    except NotFound:
        account_id = printable(who)
    (listed,) = _listed(settings, store, [account_id])
    with store.read() as db:
        page = page_of_requests(db, [requests.c.account_id == account_id], _RECENT, cursor)
        served_at = last_served_at(db, account_id)
    if not (listed.account or page.total or listed.failing):
        raise NotFound(f'No account has the id or name "{who}".')
    return History(listed, served_at, page)


def account_story(settings: Settings, store: Store, who: str) -> views.AccountStory:
    """A removed account is not found, so that a billing system can see that it is gone."""
    history = history_of(settings, store, who, Cursor())
    if account := history.who.account:
        fields = asdict(account)
    else:
        with store.read() as db:
            if db.scalar(select(accounts.c.id).filter_by(id=history.who.id)):
                raise NotFound(f'The account "{who}" was removed.')
        fields = dict.fromkeys(views.Account.__struct_fields__)
        fields |= {"id": history.who.id, "has_key": False, "has_upstream_key": False}
        fields |= {"keys": [], "allow_shared_keys": False}
    failing = history.who.failing
    return views.AccountStory(
        **fields,
        registered=account is not None,
        dark=None if failing and failing.ended_at else failing,
        last_success_at=history.last_success_at,
        recent=history.requests.failures,
    )


def _listed(settings: Settings, store: Store, ids: list[str]) -> list[Listed]:
    found = dark_accounts(settings, store, time.time())
    dark = {one.account_id: one for one in found.accounts}
    failing = dark | {one.account_id: one for one in found.not_yet + found.ended}
    stored = Accounts(store, settings).with_ids(ids)
    known = {one.id: views.Account(**shown(one)) for one in stored}
    keys = {one.id: _upstream_key(settings, one) for one in stored}
    return [
        Listed(id_, known.get(id_), failing.get(id_), id_ in dark, keys.get(id_)) for id_ in ids
    ]


def _upstream_key(settings: Settings, account: Account) -> str:
    """Which key its requests go upstream with, in words."""
    if account.sealed_upstream_key:
        others = ", and shared ones elsewhere" if account.allow_shared_keys else ""
        return f"its own, on {account.connection}{others}"
    forwarding = next((one.name for one in settings.connections if one.forward_keys), None)
    return (
        f"the caller's, forwarded to {forwarding}"
        if forwarding and not all(key.minted for key in account.active_keys)
        else "shared"
    )


def _registered(settings: Settings, store: Store, ids: list[str]) -> list[views.Account]:
    return [views.Account(**shown(one)) for one in Accounts(store, settings).with_ids(ids)]
