"""Who may read, send telemetry and change accounts."""

import hmac
import os
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from tellwhy_services.errors import SetupError
from tellwhy_services.keys import key_from_env
from tellwhy_services.settings.base import is_loopback
from tellwhy_services.settings.inspector import InspectorSection

COOKIE = "tellwhy_session"
SESSION_S = 14 * 86_400
_MIN_TOKEN = 16


class Right(StrEnum):
    READ = "read"
    INGEST = "ingest"
    ADMIN = "admin"


class Denial(NamedTuple):
    status: int
    why: str


class Access:
    """A token that is set is always asked for. Without one, only loopback is open, and never to
    admin routes. Raises `SetupError` if the inspector would be exposed with no token at all.
    """

    def __init__(self, section: InspectorSection) -> None:
        self._hosts = section.allowed_hosts
        self._on_loopback = is_loopback(section.listen.host)
        # Other host names mean a proxy in front, and so callers from elsewhere.
        self._exposed = bool(self._hosts) or not self._on_loopback
        self._variables = {right: _variable(section, right) for right in Right}
        self._tokens = {
            right: _token(variable)
            for right, variable in self._variables.items()
            if getattr(section, f"{right}_token_env") or os.environ.get(variable, "").strip()
        }
        if len(set(self._tokens.values())) < len(self._tokens):
            raise SetupError("inspector: two of its tokens are the same. Give each its own.")
        if self._exposed and not self._tokens:
            raise SetupError(
                "inspector: it can be reached from other machines, and has no token. Set "
                f"{self._variables[Right.READ]} to a long random value, or listen on 127.0.0.1."
            )

    def check_address(self, request: HTTPConnection) -> Denial | None:
        """Stops other sites' pages from reaching us through a visitor's browser."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name = _host_name(f"//{host}")
        if (self._on_loopback or self._hosts) and not (is_loopback(name) or name in self._hosts):
            return Denial(403, "This Host is not served. List it in inspector.allowed_hosts.")
        is_ours = not origin or origin.lower().partition("://")[2] == host
        if not is_ours and _host_name(origin or "") not in self._hosts:
            return Denial(403, "Requests from another Origin are refused.")
        return None

    def check_right(self, request: HTTPConnection, right: Right, now: float) -> Denial | None:
        if right not in self._tokens:
            if self._exposed or right is Right.ADMIN:
                return Denial(403, f"This is closed until {self._variables[right]} is set.")
            return None
        scheme, _, presented = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.is_token(right, presented):
            return None
        if right is Right.READ and self._is_session(request.cookies.get(COOKIE, ""), now):
            return None
        return Denial(401, f"Send the {right} token as `Authorization: Bearer ...`.")

    def is_token(self, right: Right, presented: str) -> bool:
        return right in self._tokens and _same(presented.strip(), self._tokens[right])

    def new_session(self, now: float) -> str:
        """Signed with the read token, so it holds on every replica and ends when that changes."""
        return self._signed(str(int(now + SESSION_S)))

    def _is_session(self, cookie: str, now: float) -> bool:
        ends = cookie.partition(".")[0]
        return _same(cookie, self._signed(ends)) and int(ends) > now

    def _signed(self, ends: str) -> str:
        key, text = self._tokens[Right.READ].encode(), f"session {ends}".encode(errors="replace")
        return f"{ends}.{hmac.digest(key, text, 'sha256').hex()}"


def _variable(section: InspectorSection, right: Right) -> str:
    return getattr(section, f"{right}_token_env") or f"TELLWHY_{right.upper()}_TOKEN"


def _token(variable: str) -> str:
    if len(token := key_from_env(variable)) < _MIN_TOKEN:
        raise SetupError(
            f"{variable} is under {_MIN_TOKEN} characters. Make one: openssl rand -hex 24"
        )
    return token


def _same(presented: str, expected: str) -> bool:
    return hmac.compare_digest(presented.encode(errors="replace"), expected.encode())


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
