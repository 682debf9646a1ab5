"""Accounts' upstream keys are stored encrypted, with a secret that is kept apart from the store."""

import base64
import hashlib
import os
import secrets
from functools import cache
from pathlib import Path

import platformdirs
from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from filelock import FileLock

from tellwhy import register_secret
from tellwhy_services.errors import SetupError

SECRET_VARIABLE = "TELLWHY_SECRET_KEY"
OLD_SECRET_VARIABLE = "TELLWHY_OLD_SECRET_KEY"


def secret_file() -> Path:
    """One secret a line, the newest first."""
    return platformdirs.user_config_path("tellwhy", appauthor=False) / "secret.key"


def encrypt(key: str) -> str:
    if not _from_env(SECRET_VARIABLE) and not _from_file():
        _prepend_new_secret(only_if_empty=True)
    newest, *_ = _from_env(SECRET_VARIABLE) or _from_file()
    return _cipher(newest).encrypt(key.encode()).decode()


def decrypt(sealed: str, *, register: bool = True) -> str:
    """Raises `SetupError` if none of the known secrets opens it.

    A key that is only checked, and then dropped, need not be registered with the scrubber.
    """
    known = [*_from_env(SECRET_VARIABLE), *_from_env(OLD_SECRET_VARIABLE), *_from_file()]
    try:
        key = MultiFernet(map(_cipher, known)).decrypt(sealed).decode()
    except (InvalidToken, ValueError):
        raise SetupError(
            f"An account's upstream key was encrypted with a secret that is in neither "
            f"{SECRET_VARIABLE} nor {secret_file()}. Restore that secret, or set the key again."
        ) from None
    if register:
        register_secret(key)
    return key


def renew_secret_file() -> Path | None:
    """Put a new secret first, unless the environment holds the secret."""
    if _from_env(SECRET_VARIABLE):
        return None
    _prepend_new_secret(only_if_empty=False)
    return secret_file()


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
def _cipher(secret: str) -> Fernet:
    register_secret(secret)
    # Stretched, because the secret may be a phrase that someone chose.
    key = hashlib.scrypt(os.fsencode(secret), salt=b"tellwhy", n=1 << 14, r=8, p=1, dklen=32)
    return Fernet(base64.urlsafe_b64encode(key))
