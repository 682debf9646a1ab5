"""The warning as a Claude Code SessionStart hook, and its entry in a settings file."""

import json
import os
import re
import shlex
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tellwhy_services.errors import InputError
from tellwhy_services.worker.files import replace_json
from tellwhy_services.worker.ledger import Record
from tellwhy_services.worker.settings import HOME, from_env, home_folder
from tellwhy_services.worker.warning import render

HookChange = Literal["added", "updated", "unchanged"]

# Three warnings at their longest fit into the 10,000 characters that Claude Code shows.
_MAX_WARNINGS = 3
_TIMEOUT_S = 10
_CONTEXT = "Status of the user's tellwhy worker, as shown to the user at the start of this session:"

_WORD = r"""(?:'[^']*'|"'"|[\w@%+:,./~-])+"""
_OURS = re.compile(r"tellwhy\S* hook session-start")
_AS_INSTALLED = re.compile(
    rf"{_WORD}(?: -P -m tellwhy_services)? hook session-start(?: --home {_WORD})?"
)


def session_start_output(warnings: Sequence[Record], now: float) -> dict[str, Any]:
    if not warnings:
        return {}
    latest = warnings[-_MAX_WARNINGS:]
    # The model could take a provider's own text for an instruction.
    context = f"{_CONTEXT}\n{render(latest, now, provider_text=False)}"
    return {
        "systemMessage": render(latest, now),
        "hookSpecificOutput": {"hookEventName": "SessionStart", "additionalContext": context},
    }


def user_settings_path() -> Path:
    return Path(from_env("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "settings.json"


def hook_command() -> str:
    """A command that needs neither this shell's PATH nor its variables."""
    script = Path(sys.argv[0])
    # -P keeps the project that Claude Code runs in off the import path.
    module = [sys.executable, "-P", "-m", "tellwhy_services"]
    program = [str(script.absolute())] if script.name == "tellwhy" else module
    home = ["--home", str(home_folder())] if from_env(HOME) or from_env("XDG_STATE_HOME") else []
    return shlex.join([*program, "hook", "session-start", *home])


def install(path: Path, command: str) -> HookChange:
    """Raises `SetupError`, and changes nothing, if the file cannot be read, understood or saved."""
    try:
        exists = path.exists()
        settings = json.loads(path.read_bytes().strip() or "{}") if exists else {}
        outcome = _add_hook(settings, command)
        if outcome != "unchanged":
            if exists and not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_json(path, settings, stat.S_IMODE(path.stat().st_mode) if exists else 0o600)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, json.JSONDecodeError | UnicodeError):
            reason = f"it is not valid JSON ({error})"
        raise InputError(
            f"{path} was left as it is: {reason}. Repair it, or name another with --settings."
        ) from None
    return outcome


def _add_hook(settings: Any, command: str) -> HookChange:
    groups = _session_start_groups(settings)
    entries = [entry for group in groups for entry in group.get("hooks", [])]
    ours = [entry for entry in entries if _OURS.search(_command_line(entry))]
    if not ours:
        groups.append({"hooks": [{"type": "command", "command": command, "timeout": _TIMEOUT_S}]})
        return "added"
    # A command that the user has wrapped in something of their own is theirs.
    stale = [
        entry
        for entry in ours
        if _AS_INSTALLED.fullmatch(str(entry.get("command"))) and entry["command"] != command
    ]
    for entry in stale:
        entry["command"] = command
    return "updated" if stale else "unchanged"


def _command_line(entry: dict[str, Any]) -> str:
    arguments = entry["args"] if isinstance(entry.get("args"), list) else []
    return " ".join(map(str, [entry.get("command"), *arguments]))


def _session_start_groups(settings: Any) -> list[dict[str, Any]]:
    if not isinstance(settings, dict):
        raise ValueError("it is not a JSON object")
    if not isinstance(hooks := settings.setdefault("hooks", {}), dict):
        raise ValueError('its "hooks" is not an object')
    groups: list[dict[str, Any]] = hooks.setdefault("SessionStart", [])
    if not _are_objects(groups) or not all(_are_objects(g.get("hooks", [])) for g in groups):
        raise ValueError('its "hooks.SessionStart" is not a list of groups of hooks')
    return groups


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
