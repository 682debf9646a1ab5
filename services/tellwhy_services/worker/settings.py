"""Where a worker calls, with which key, and where it keeps its ledger."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import platformdirs

from tellwhy_services.errors import SetupError
from tellwhy_services.keys import clean_key

BASE_URL, API_KEY = "TELLWHY_BASE_URL", "TELLWHY_API_KEY"
MODEL, HOME = "TELLWHY_MODEL", "TELLWHY_HOME"
DEFAULT_TIMEOUT_S = 630  # Just over the gateway's own, so that its diagnosis arrives first.
_EXAMPLE_URL = "http://127.0.0.1:8787/v1"


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    base_url: str
    api_key: str = field(repr=False)
    model: str | None
    home: Path

    @classmethod
    def load(
        cls,
        base_url: str | None = None,
        api_key: str | None = None,
        model: str | None = None,
        home: Path | str | None = None,
    ) -> Self:
        """Take what is not given from the environment. Raises `SetupError`."""
        url = _checked_url(base_url or from_env(BASE_URL), "base_url" if base_url else BASE_URL)
        if not (key := api_key or from_env(API_KEY)):
            raise SetupError(
                f"{API_KEY} is not set. Set it to your API key, "
                "or to any word if the server needs none."
            )
        key = clean_key(key, "api_key" if api_key else API_KEY)
        return cls(url, key, model or from_env(MODEL), home_folder(home))


def from_env(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def home_folder(given: Path | str | None = None) -> Path:
    folder = given or from_env(HOME) or platformdirs.user_state_dir("tellwhy", appauthor=False)
    # Unlike Path.expanduser, this never raises.
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111


def tidy_url(url: str) -> str:
    return url.strip().rstrip("/")


def _checked_url(url: str | None, source: str) -> str:
    if not url:
        raise SetupError(f"{source} is not set. Set it to the gateway's URL, like {_EXAMPLE_URL}.")
    # The URL is never quoted: a key in the wrong variable is a common reason to be here.
    if problem := _url_problem(tidy_url(url)):
        raise SetupError(f"{source} {problem}. Write it like {_EXAMPLE_URL}.")
    return tidy_url(url)


def _url_problem(url: str) -> str | None:
    if not url.lower().startswith(("http://", "https://")):
        return "does not start with http:// or https://"
    if " " in url or not url.isprintable():
        return "holds white space or a control character"
    if "?" in url or "#" in url:
        return "has a query or a fragment"
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            return f"holds a user name or password, but the key belongs in {API_KEY}"
        if parts.port == 0 or not (parts.hostname or "").encode("idna"):
            return "lacks a host or a port"
    except ValueError:
        return "has a host or a port that is not valid"
    if not parts.path:
        # Every call would come back as a bad request, and a run would record each job as one.
        return "lacks the /v1 at its end"
    # Not at the top, because showing the warning needs no protocol.
    from tellwhy._internal import PROTOCOLS

    routes = (route for protocol in PROTOCOLS.values() for route in protocol.routes)
    if parts.path.endswith(tuple(one.path.removeprefix("/v1") for one in routes if one.operation)):
        return "ends in a route, which the worker adds itself"
    return None
