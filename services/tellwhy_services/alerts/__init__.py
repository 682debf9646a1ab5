"""Pure rules for incidents and dark accounts, and in `watch`, the one job that applies them."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("job", "check"):
        raise AttributeError(name)
    return getattr(__import__("importlib").import_module(f"{__name__}.watch"), name)
