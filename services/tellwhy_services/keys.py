"""Keys read from outside: trimmed, checked and registered with the scrubber."""

import os
import re

from tellwhy import register_secret
from tellwhy_services.errors import SetupError, TellwhyError


def clean_key(value: str, source: str) -> str:
    """As `check_key`, for a key of the set-up, which is scrubbed from now on."""
    register_secret(value.strip())
    return check_key(value, source, SetupError)


def check_key(value: str, source: str, error: type[TellwhyError]) -> str:
    """The key without white space around it. The error names `source` and never quotes the key."""
    if not (key := value.strip()):
        raise error(f"{source} is empty. Set it to the key.")
    # HTTP libraries quote a header that they cannot send, so such a key must never reach one.
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise error(
            f"{source} holds a space, a line break or a character outside ASCII, so it cannot be "
            "sent in a header. Copy the key again, on its own."
        )
    return key


def key_from_env(variable: str) -> str:
    return clean_key(value_from_env(variable), f"The environment variable {variable}")


def value_from_env(variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]{1,30}", variable):
            # Not quoted, because this may well be the secret in place of its variable's name.
            raise SetupError(
                "An environment variable that should hold a secret is not set. Give the "
                "variable's name, like MY_KEY, and not its value."
            )
        state = "is empty" if variable in os.environ else "is not set"
        raise SetupError(f"The environment variable {variable} {state}. Run: export {variable}=...")
    return value
