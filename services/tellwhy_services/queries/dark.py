"""Accounts that fail, with no success since."""

from sqlalchemy import select

from tellwhy._internal import summarise
from tellwhy_services.queries.views import DarkAccount, Moment
from tellwhy_services.store import Store
from tellwhy_services.store.schema import account_activity, accounts, requests


def failing_accounts(store: Store, began_by: float, only: str | None = None) -> list[DarkAccount]:
    """Those whose first failure came at `began_by` or earlier, the longest dark first."""
    activity, latest = account_activity.c, requests.c
    query = (
        select(account_activity, accounts.c.name, latest.reason, latest.cause)
        .add_columns(latest.transport_code, latest.id.label("recorded"))
        .join(accounts, accounts.c.id == activity.account_id)
        .outerjoin(requests, latest.id == activity.last_request_id)
        .where(activity.failing_since <= began_by, accounts.c.name.is_not(None))
        .order_by(activity.failing_since, activity.account_id)
    )
    if only:
        query = query.where(activity.account_id == only)
    with store.read() as db:
        return [
            DarkAccount(
                account_id=row.account_id,
                account_name=row.name,
                since=Moment(row.failing_since),
                failures=row.failures,
                code=row.last_code,
                summary=row.recorded and summarise(row.reason, row.cause, row.transport_code),
                request_id=row.last_request_id,
                last_failure_at=Moment(row.last_failure_at),
                last_success_at=Moment.of(row.last_success_at),
            )
            for row in db.execute(query)
        ]
