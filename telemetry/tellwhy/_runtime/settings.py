"""Settings that come from the environment. A bad one is refused by name."""

import math
import os

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def number_from(variable: str, default: float, *, least: float, most: float = math.inf) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        number = float(text or default)
    except ValueError:
        number = math.nan
    if not (least <= number <= most and math.isfinite(number)):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{variable} is {text!r}. Set it to a number {allowed}, or unset it.")
    return number


def log_level() -> str:
    level = os.environ.get("TELLWHY_LOG_LEVEL", "").strip().upper() or "INFO"
    if level not in _LEVELS:
        raise ValueError(f"TELLWHY_LOG_LEVEL is {level!r}. Use one of: {', '.join(_LEVELS)}.")
    return level
