"""An account and its keys, and how their ids are made."""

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


class KeyState(StrEnum):
    ACTIVE = "active"
    # An import gave another key in its place. A later import may bring it back.
    REPLACED = "replaced"
    # Revoked or rotated by the operator, perhaps because it leaked. It never comes back.
    REVOKED = "revoked"


# A gateway holds every account in memory. `gc=False` keeps them out of its garbage collections.
class Key(Struct, frozen=True, gc=False, omit_defaults=True):
    """A customer's key. `minted` says that tellwhy made it, so no upstream knows it."""

    hash: str
    minted: bool = False
    name: str | None = None
    state: KeyState = KeyState.ACTIVE

    def __repr__(self) -> str:
        return f"Key({self.id!r}, {self.state})"

    @property
    def id(self) -> str:
        return key_id(self.hash)

    @property
    def is_active(self) -> bool:
        return self.state is KeyState.ACTIVE

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, "name": self.name, "active": self.is_active}


class Account(Struct, frozen=True, gc=False):
    """A removed account has no `name`.

    `keys` has the active keys, the oldest first, and then those that ended, the latest first.
    No key, active or not, belongs to two accounts.
    """

    id: str
    name: str | None
    status: Status
    created_at: float
    keys: tuple[Key, ...] = ()
    limit_usd: float | None = None
    connection: str | None = None
    sealed_upstream_key: str | None = None
    allow_shared_keys: bool = False
    rate_limit: Rate | None = None
    revision: int = 0

    def __repr__(self) -> str:
        return f"Account({self.id!r}, revision={self.revision})"

    @property
    def active_keys(self) -> list[Key]:
        return [key for key in self.keys if key.is_active]

    @property
    def is_unclaimed(self) -> bool:
        """The gateway made it for a forwarded key, and the operator has not named it since."""
        return self.name == self.id and any(
            self.id == forwarded_account_id(key.hash) for key in self.active_keys
        )

    def removed(self) -> "Account":
        return Account(self.id, None, Status.NONE, self.created_at)

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "status": self.status,
            "rate_limit": self.rate_limit and str(self.rate_limit),
            "limit_usd": self.limit_usd,
            "connection": self.connection,
            "has_key": bool(self.active_keys),
            "keys": [key.as_json() for key in self.keys],
            "has_upstream_key": self.sealed_upstream_key is not None,
            "allow_shared_keys": self.allow_shared_keys,
            "created_at": iso(self.created_at),
        }


def hash_key(key: bytes) -> str:
    """A fast hash is safe, because a key is random and too long to guess."""
    return hashlib.sha256(key).hexdigest()


def new_key() -> str:
    return MINTED_PREFIX.decode() + secrets.token_urlsafe(32)


def new_id() -> str:
    return ID_PREFIX + secrets.token_hex(8)


def key_id(key_hash: str) -> str:
    """Names a key in records and pages. It is derived, so a key has it before it is stored."""
    return "kid_" + hash_key(f"tellwhy key {key_hash}".encode())[:12]


def forwarded_account_id(key_hash: str) -> str:
    """The same in every process. It is hashed again because LiteLLM uses the hash as a key's id."""
    return ID_PREFIX + hash_key(f"tellwhy account {key_hash}".encode())[:16]
