"""Accounts as support sees them: no key, and how their requests have gone."""

import time
from typing import Any

from sqlalchemy import select

from tellwhy_services.queries import views
from tellwhy_services.queries.dark import failing_accounts
from tellwhy_services.queries.requests import RECORDS, summary_of
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Account, Accounts
from tellwhy_services.store.schema import account_activity, requests

_RECENT = 30


def shown(account: Account) -> dict[str, Any]:
    """The fields of `views.Account`."""
    return account.as_json() | {"created_at": views.Moment(account.created_at)}


def list_accounts(settings: Settings, store: Store, after: str, limit: int) -> views.AccountPage:
    found = Accounts(store, settings).by_name(after, limit + 1)
    page = [views.Account(**shown(account)) for account in found[:limit]]
    return views.AccountPage(page, page[-1].name if len(found) > limit else None)


def account_story(settings: Settings, store: Store, who: str) -> views.AccountStory:
    account = Accounts(store, settings).find(who)
    latest = RECORDS.where(requests.c.account_id == account.id).order_by(requests.c.time.desc())
    served = select(account_activity.c.last_success_at).filter_by(account_id=account.id)
    dark = failing_accounts(store, time.time(), account.id)
    with store.read() as db:
        return views.AccountStory(
            **shown(account),
            dark=dark[0] if dark else None,
            last_success_at=views.Moment.of(db.scalar(served)),
            recent=list(map(summary_of, db.execute(latest.limit(_RECENT)))),
        )
