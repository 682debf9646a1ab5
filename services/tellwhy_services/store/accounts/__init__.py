"""Customers' accounts. A customer's key is stored only as its hash."""

from tellwhy_services.store.accounts.changes import Changes, Outcome, RowErrors, read_rate_limit
from tellwhy_services.store.accounts.model import (
    MINTED_PREFIX,
    SERVED,
    Account,
    Key,
    Status,
    forwarded_account_id,
    hash_key,
    key_id,
)
from tellwhy_services.store.accounts.repository import Accounts

__all__ = [
    "MINTED_PREFIX",
    "SERVED",
    "Account",
    "Accounts",
    "Changes",
    "Key",
    "Outcome",
    "RowErrors",
    "Status",
    "forwarded_account_id",
    "hash_key",
    "key_id",
    "read_rate_limit",
]
