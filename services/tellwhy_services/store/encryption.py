"""Accounts' upstream keys are stored encrypted, with a secret that is kept apart from the store.

The store holds a fingerprint of each secret that the gateway started with. A process with another
secret can thus be stopped before it stores a key that the gateway cannot read.
"""

import base64
import contextlib
import hashlib
import os
import secrets
from functools import cache, cached_property
from pathlib import Path

import platformdirs
from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from filelock import FileLock
from sqlalchemy import Connection, delete, insert, select

from tellwhy import register_secret
from tellwhy_services.errors import SetupError, StoreUnavailable
from tellwhy_services.store.database import Store, take_numbers
from tellwhy_services.store.schema import accounts, secret_fingerprints

SECRET_VARIABLE = "TELLWHY_SECRET_KEY"
OLD_SECRET_VARIABLE = "TELLWHY_OLD_SECRET_KEY"
# Recorded in place of a fingerprint for a gateway that has no secret and cannot make one.
_NO_SECRET = "none"


def secret_file() -> Path:
    """One secret a line, the newest first."""
    return platformdirs.user_config_path("tellwhy", appauthor=False) / "secret.key"


def secret_source() -> str:
    """Where this process's newest secret is kept, or would be."""
    return SECRET_VARIABLE if _from_env(SECRET_VARIABLE) else str(secret_file())


def decrypt(encrypted: str, *, register: bool = True) -> str:
    """Raises `SetupError` if none of the known secrets opens it.

    A key that is only checked, and then dropped, need not be registered with the scrubber.
    """
    key = _decrypt(encrypted, _known_secrets())
    if register:
        register_secret(key)
    return key


def record_gateway_secrets(store: Store) -> None:
    """Called as a gateway starts. It makes the key file if it has no secret yet."""
    known = []
    # Most gateways never need a secret, so an unusable home folder is no reason not to start.
    with contextlib.suppress(SetupError):
        _ensure_secret()
        known = _known_secrets()
    fingerprints = [_fingerprint(secret) for secret in known]
    # A store that is full or locked can still be read, and the gateway serves from that.
    with contextlib.suppress(StoreUnavailable), store.write() as db:
        _record(db, fingerprints or [_NO_SECRET])


def secret_problem(store: Store) -> str | None:
    """Why this process could not store an upstream key that the gateway can read."""
    with store.read() as db:
        try:
            Cipher(db, dry_run=True).encrypt("")
        except SetupError as error:
            return str(error)
    return None


class Cipher:
    """Encrypts upstream keys for one store. Raises `SetupError` if its gateway could not read them.

    With `dry_run` it makes no key file, and what it gives must not be stored.
    """

    def __init__(self, db: Connection, *, dry_run: bool = False) -> None:
        self._db = db
        self._dry_run = dry_run

    def encrypt(self, key: str, present: str | None = None) -> str:
        """`present` is given back if it already holds `key`, so that nothing seems to change."""
        fernet = self._encrypter
        with contextlib.suppress(InvalidToken):
            if present and fernet.decrypt(present).decode() == key:
                return present
        return fernet.encrypt(key.encode()).decode()

    def decrypt(self, encrypted: str) -> str:
        return _decrypt(encrypted, self._secrets)

    def rotate(self) -> None:
        """Encrypt with a new secret from now on: the environment's, or one put in the key file."""
        self._shared_secret()
        if not _from_env(SECRET_VARIABLE):
            _prepend_new_secret(only_if_empty=False)
        newest, *_ = _from_env(SECRET_VARIABLE) or _from_file()
        self._encrypter = _fernet(newest)
        _record(self._db, [_fingerprint(newest)])

    @cached_property
    def _secrets(self) -> list[str]:
        return _known_secrets()

    @cached_property
    def _encrypter(self) -> Fernet:
        if secret := self._shared_secret():
            return _fernet(secret)
        if self._dry_run and not self._secrets:
            return Fernet(Fernet.generate_key())
        _ensure_secret()
        newest, *_ = _from_env(SECRET_VARIABLE) or _from_file() or self._secrets
        return _fernet(newest)

    def _shared_secret(self) -> str | None:
        """The newest of our secrets that the gateway has too. None if none is recorded."""
        rows = self._db.execute(select(secret_fingerprints))
        if not (recorded := {row.fingerprint: row.source for row in rows}):
            self._check_against_stored_key()
            return None
        for secret in self._secrets:
            if _fingerprint(secret) in recorded:
                return secret
        theirs = min(recorded.values())
        if _NO_SECRET in recorded:
            raise SetupError(
                f"The gateway has no secret to decrypt upstream keys with, as it cannot use "
                f"{theirs}. Restart it with {SECRET_VARIABLE} set, and set the same here."
            )
        ours = f"another, from {secret_source()}" if self._secrets else "none"
        raise SetupError(
            f"The gateway could not decrypt an upstream key stored from here. It last started "
            f"with a secret from {theirs}, and this process has {ours}. Set {SECRET_VARIABLE} here "
            "to that secret. If you are replacing it, restart the gateway with the new one first."
        )

    def _check_against_stored_key(self) -> None:
        encrypted = accounts.c.sealed_upstream_key
        latest = (
            select(encrypted).where(encrypted.is_not(None)).order_by(accounts.c.revision.desc())
        )
        try:
            if stored := self._db.scalar(latest.limit(1)):
                self.decrypt(stored)
        except SetupError:
            raise SetupError(
                f"The store's upstream keys are encrypted with a secret that is in neither "
                f"{SECRET_VARIABLE} nor {secret_file()}. Set {SECRET_VARIABLE} to it. If it is "
                "lost, start the gateway with a new secret, and then set each key again."
            ) from None


def _record(db: Connection, fingerprints: list[str]) -> None:
    # Takes the accounts' lock, because replicas may start together.
    take_numbers(db, "accounts", 0)
    db.execute(delete(secret_fingerprints))
    rows = [{"fingerprint": one, "source": secret_source()} for one in set(fingerprints)]
    db.execute(insert(secret_fingerprints), rows)


def _decrypt(encrypted: str, known: list[str]) -> str:
    try:
        return MultiFernet(map(_fernet, known)).decrypt(encrypted).decode()
    except (InvalidToken, ValueError):
        raise SetupError(
            f"An account's upstream key was encrypted with a secret that is in neither "
            f"{SECRET_VARIABLE} nor {secret_file()}. Restore that secret, or set the key again."
        ) from None


def _known_secrets() -> list[str]:
    return [*_from_env(SECRET_VARIABLE), *_from_env(OLD_SECRET_VARIABLE), *_from_file()]


def _ensure_secret() -> None:
    if not _from_env(SECRET_VARIABLE) and not _from_file():
        _prepend_new_secret(only_if_empty=True)


def _from_env(variable: str) -> list[str]:
    return [secret] if (secret := os.environ.get(variable, "").strip()) else []


def _from_file() -> list[str]:
    try:
        return secret_file().read_text(encoding="utf-8-sig").split()
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise SetupError(f"{secret_file()} cannot be read: {why}.") from None


def _prepend_new_secret(*, only_if_empty: bool) -> None:
    path = secret_file()
    draft = path.with_suffix(".new")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            if (older := _from_file()) and only_if_empty:
                return
            draft.touch(0o600)
            with draft.open("w", encoding="utf-8") as file:
                print(secrets.token_urlsafe(32), *older, sep="\n", file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise SetupError(
            f"{path} cannot be written: {error.strerror}. Set {SECRET_VARIABLE} instead."
        ) from None


@cache
def _stretched(secret: str) -> bytes:
    """Slow to compute, because the secret may be a phrase that someone chose."""
    register_secret(secret)
    return hashlib.scrypt(os.fsencode(secret), salt=b"tellwhy", n=1 << 14, r=8, p=1, dklen=32)


@cache
def _fernet(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_stretched(secret)))


def _fingerprint(secret: str) -> str:
    return hashlib.sha256(_stretched(secret)).hexdigest()
