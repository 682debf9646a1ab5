"""Checks a customer's keys, and works out an account's list of them after a change."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from tellwhy_services.errors import Conflict, InputError, NotFound
from tellwhy_services.keys import check_key
from tellwhy_services.store.accounts.model import Account, Key, KeyState, hash_key, new_key

MAX_NAME_LENGTH = 200
# For an account's active keys, and as many again for those that it no longer has.
MAX_KEYS = 1000
# Even in hexadecimal this is 80 bits, which nobody who steals the hashes can search through.
MIN_KEY_LENGTH = 20


class KeyConflict(Conflict):
    """It has the key's hash, so that an import can name the row."""

    def __init__(self, message: str, key_hash: str) -> None:
        super().__init__(message)
        self.key_hash = key_hash


def mint(name: str | None) -> tuple[Key, str]:
    """A new key: what is stored of it, and the secret."""
    secret = new_key()
    return replace(given(secret, None, name), minted=True), secret


def given(key: str | None, key_sha256: str | None, name: str | None) -> Key:
    """A key that the customer already has, from its text or its hash."""
    if key is not None and key_sha256 is not None:
        raise InputError("Both key and key_sha256 are given. Keep one.")
    key_hash = _checked_hash(key_sha256) if key_sha256 is not None else _hash_of(key or "")
    return Key(key_hash, name=None if name is None else check_name(name.strip(), "key_name", key))


def check_name(name: str, field: str, key: str | None) -> str:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"A {field} is one line of 1 to {MAX_NAME_LENGTH} printable characters.")
    if key and key.strip() in name:
        raise InputError(f"The {field} holds the key, and names are stored as they are.")
    return name


def find(account: Account, which: str) -> Key:
    """By its id, its hash or its name. A name means an active key if there is one."""
    named = [key for key in account.keys if which.strip() in (key.id, key.hash, key.name)]
    if len(active := [key for key in named if key.is_active]) > 1:
        ids = ", ".join(key.id for key in active[:5])
        raise InputError(f"{len(active)} keys have this name. Give the id of one: {ids}.")
    if not named:
        # Not quoted, because it may be the key itself.
        raise NotFound(
            f"The account has no key with that id or name. See `tellwhy accounts keys list "
            f"{account.id}`."
        )
    return named[0]


def updated(
    known: Sequence[Key], added: Sequence[Key], revoked: Sequence[Key] | None
) -> tuple[Key, ...]:
    """The keys in the order of `Account.keys`. Without `revoked`, `added` replace by name."""
    keys = {key.hash: key for key in known}
    for key in added:
        if old := keys.get(key.hash):
            if old.state is KeyState.REVOKED:
                # Keys are revoked when they leak, so yesterday's file must not bring one back.
                raise KeyConflict(
                    "This key was rotated or revoked, and stays revoked. Leave it out.", key.hash
                )
            key = replace(key, minted=old.minted, name=key.name or old.name)
        keys[key.hash] = key
    if revoked is None:
        names, kept = {key.name for key in added}, {key.hash for key in added}
        replaced = (key for key in keys.values() if key.name in names and key.hash not in kept)
        ended = [replace(key, state=KeyState.REPLACED) for key in replaced if key.is_active]
    else:
        ended = [replace(key, state=KeyState.REVOKED) for key in revoked]
    for key in ended:
        del keys[key.hash]
    if len(active := [key for key in keys.values() if key.is_active]) > MAX_KEYS:
        raise InputError(f"An account can have up to {MAX_KEYS:,} active keys.")
    ended += (key for key in keys.values() if not key.is_active)
    return (*active, *ended[:MAX_KEYS])


def _checked_hash(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", key_hash := text.strip().lower()):
        raise InputError("key_sha256 must be the key's SHA-256, as 64 hexadecimal digits.")
    if key_hash == hash_key(b""):
        raise InputError("key_sha256 is the hash of an empty text, so the key was missing.")
    return key_hash


def _hash_of(text: str) -> str:
    key = check_key(text, "The key", InputError)
    if re.search(r"\.{3}|\*{3}", key):
        raise InputError("The key is masked with dots or stars. Give the whole key, or its hash.")
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(
            f"The key is too short: under {MIN_KEY_LENGTH} characters, it could be guessed from "
            "its stored hash. Give this customer a longer key."
        )
    return hash_key(key.encode())
