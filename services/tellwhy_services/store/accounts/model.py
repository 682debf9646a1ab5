"""An account, and how its ids and keys are made."""

import hashlib
import secrets
from enum import StrEnum
from typing import Any

from msgspec import Struct

from tellwhy_services.settings.gateway import Rate
from tellwhy_services.times import iso

ID_PREFIX = "acct_"

MINTED_PREFIX = b"tw_"


class Status(StrEnum):
    NONE = "none"
    PENDING = "pending"
    ACTIVE = "active"
    TRIALING = "trialing"
    PAST_DUE = "past_due"
    CANCELLED = "cancelled"


SERVED = (Status.ACTIVE, Status.TRIALING)


# A gateway holds them all, and so many must not lengthen its garbage collections.
class Account(Struct, frozen=True, gc=False):
    """A removed account has no `name`. One that was imported without a key has no `key_hash`.

    `minted` says that we made its present key. `retired_key_hashes` are those of the last few keys
    that it had before, the latest first. No hash, present or retired, belongs to two accounts.
    """

    id: str
    name: str | None
    key_hash: str | None
    status: Status
    created_at: float
    limit_usd: float | None = None
    connection: str | None = None
    sealed_upstream_key: str | None = None
    revision: int = 0
    rate_limit: Rate | None = None
    minted: bool = True
    retired_key_hashes: tuple[str, ...] = ()
    allow_shared_keys: bool = False

    def __repr__(self) -> str:
        return f"Account({self.id!r}, revision={self.revision})"

    @property
    def is_unclaimed(self) -> bool:
        """The gateway made it for a forwarded key, and the operator has not named it since."""
        return not self.minted and self.name == forwarded_account_id(self.key_hash or "")

    def removed(self) -> "Account":
        return Account(self.id, None, None, Status.NONE, self.created_at)

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "status": self.status,
            "rate_limit": self.rate_limit and str(self.rate_limit),
            "limit_usd": self.limit_usd,
            "connection": self.connection,
            "has_key": self.key_hash is not None,
            "has_upstream_key": self.sealed_upstream_key is not None,
            "created_at": iso(self.created_at),
        }


def hash_key(key: bytes) -> str:
    """A fast hash is safe, because a key is random and too long to guess."""
    return hashlib.sha256(key).hexdigest()


def new_key() -> str:
    return MINTED_PREFIX.decode() + secrets.token_urlsafe(32)


def new_id() -> str:
    return ID_PREFIX + secrets.token_hex(8)


def forwarded_account_id(key_hash: str) -> str:
    """The same in every process. It is hashed again because LiteLLM uses the hash as a key's id."""
    return ID_PREFIX + hash_key(f"tellwhy account {key_hash}".encode())[:16]
