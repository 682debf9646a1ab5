"""Finds accounts whose own upstream key cannot be used, before one of their requests does."""

from collections import defaultdict
from collections.abc import Iterable

from tellwhy_services.errors import SetupError
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption
from tellwhy_services.store.accounts import Account


def unusable_keys(accounts: Iterable[Account], settings: Settings) -> list[str]:
    """Each problem once, with its fix and the accounts that have it."""
    having = defaultdict(list)
    for account in accounts:
        if account.connection and account.sealed_upstream_key:
            try:
                settings.connection(account.connection)
                encryption.decrypt(account.sealed_upstream_key, register=False)
            except SetupError as error:
                having[str(error)].append(account.id)
    return [f"{problem} This stops {_some_of(ids)}." for problem, ids in having.items()]


def _some_of(ids: list[str]) -> str:
    return ", ".join(ids[:3]) + (f" and {len(ids) - 3} more" if len(ids) > 3 else "")
