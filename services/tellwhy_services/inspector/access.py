"""Who may read, send telemetry and change accounts."""

import hmac
import os
import secrets
from enum import StrEnum
from typing import NamedTuple

from starlette.requests import HTTPConnection

from tellwhy_services.errors import SetupError
from tellwhy_services.inspector.relays import host_of, is_proxied, may_be_tunnelled, split_url
from tellwhy_services.keys import key_from_env
from tellwhy_services.settings.base import is_loopback
from tellwhy_services.settings.inspector import InspectorSection
from tellwhy_services.store import Store
from tellwhy_services.store.sessions import is_revoked, revoke_session

COOKIE = "tellwhy_session"
SESSION_S = 14 * 86_400
_MIN_TOKEN = 16
_NAME_THE_ADDRESS = (
    "If it is the inspector's own, put it in `inspector.public_url` or `inspector.allowed_hosts`."
)


class Right(StrEnum):
    READ = "read"
    INGEST = "ingest"
    ADMIN = "admin"


class Denial(NamedTuple):
    status: int
    why: str


class _Session(NamedTuple):
    id: str
    expires_at: int


class Access:
    """A token that is set is always asked for. Without one, only direct callers on loopback are
    let in, and never to admin routes. Raises `SetupError` if the inspector would be exposed with
    no token at all.
    """

    def __init__(self, section: InspectorSection) -> None:
        self._hosts = section.allowed_hosts
        self._public_origin = (section.public_url or "").lower()
        self._on_loopback = is_loopback(section.listen.host)
        self._checks_host = self._on_loopback or bool(section.allowed_hosts)
        # Other host names mean a proxy in front, and so callers from elsewhere.
        self._exposed = bool(section.allowed_hosts) or not self._on_loopback
        self._variables = {right: _variable(section, right) for right in Right}
        self._tokens = {
            right: _token(variable)
            for right, variable in self._variables.items()
            if getattr(section, f"{right}_token_env") or os.environ.get(variable, "").strip()
        }
        if len(set(self._tokens.values())) < len(self._tokens):
            raise SetupError("inspector: two of its tokens are the same. Give each its own.")
        grpc = section.grpc_listen
        if grpc and not is_loopback(grpc.host) and Right.INGEST not in self._tokens:
            raise SetupError(
                "inspector.grpc_listen: it can be reached from other machines, and has no token. "
                f"Set {self._variables[Right.INGEST]} to a long random value, or use 127.0.0.1."
            )
        if self._exposed and not self._tokens:
            raise SetupError(
                "inspector: it can be reached from other machines, and has no token. Set "
                f"{self._variables[Right.READ]} to a long random value, or listen on 127.0.0.1."
            )

    def check_address(self, request: HTTPConnection) -> Denial | None:
        """Against DNS rebinding and cross-site requests from a visitor's browser."""
        host, origin = host_of(request), request.headers.get("origin", "").lower()
        known = {*self._hosts, split_url(self._public_origin).hostname} - {None}
        if self._checks_host and not (is_loopback(host.hostname or "") or host.hostname in known):
            return Denial(403, f"This Host is not served. {_NAME_THE_ADDRESS}")
        is_same_origin = (
            origin in ("", self._public_origin)
            or origin.partition("://")[2] == host.netloc.lower()
            or split_url(origin).hostname in self._hosts
            # A proxy may rewrite Host, but the browser still knows where the page came from.
            or request.headers.get("sec-fetch-site") == "same-origin"
        )
        if not is_same_origin:
            return Denial(403, f"Requests from another Origin are refused. {_NAME_THE_ADDRESS}")
        return None

    def check_closed(self, request: HTTPConnection, right: Right) -> Denial | None:
        """For a right whose token is not set."""
        if right in self._tokens:
            return None
        closed = f"This is closed until `{self._variables[right]}` is set"
        if self._exposed or right is Right.ADMIN:
            return Denial(403, f"{closed}.")
        # Collectors and Prometheus run as users of their own, and read no account's data.
        reads_accounts = right is Right.READ and request.scope["path"] != "/metrics"
        if is_proxied(request) or (reads_accounts and may_be_tunnelled(request)):
            return Denial(
                403,
                f"{closed}, because the request came through a proxy or a tunnel, or from another "
                "user of this machine. Set it to a long random value, such as the output of "
                "`openssl rand -hex 24`, and restart the inspector.",
            )
        return None

    def check_token(self, request: HTTPConnection, right: Right) -> Denial | None:
        scheme, _, presented = request.headers.get("authorization", "").partition(" ")
        if right not in self._tokens or (
            scheme.lower() == "bearer" and self.is_token(right, presented)
        ):
            return None
        return Denial(401, f"Send the {right} token as `Authorization: Bearer ...`.")

    def has_token(self, right: Right) -> bool:
        return right in self._tokens

    def variable(self, right: Right) -> str:
        return self._variables[right]

    def is_token(self, right: Right, presented: str) -> bool:
        return right in self._tokens and _same(presented.strip(), self._tokens[right])

    def new_session(self, now: float) -> str:
        """Signed with the read token, so it holds on every replica and ends when that changes."""
        return self._signed(f"{int(now + SESSION_S)}.{secrets.token_hex(16)}")

    def is_signed_in(self, request: HTTPConnection, store: Store, now: float) -> bool:
        session = self._session(request, now)
        return session is not None and not is_revoked(store, session.id)

    def sign_out(self, request: HTTPConnection, store: Store, now: float) -> None:
        if session := self._session(request, now):
            # Revocations are kept past expiry, so that a clock jump cannot purge a live one.
            revoke_session(store, *session, expired_before=now - SESSION_S)

    def _session(self, request: HTTPConnection, now: float) -> _Session | None:
        cookie = request.cookies.get(COOKIE, "")
        payload = cookie.rpartition(".")[0]
        expires_at, _, session_id = payload.partition(".")
        if not (session_id and Right.READ in self._tokens and _same(cookie, self._signed(payload))):
            return None
        return _Session(session_id, int(expires_at)) if int(expires_at) > now else None

    def _signed(self, payload: str) -> str:
        key = self._tokens[Right.READ].encode()
        text = f"session {payload}".encode(errors="replace")
        return f"{payload}.{hmac.digest(key, text, 'sha256').hex()}"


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
