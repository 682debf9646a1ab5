"""What goes wrong outside a request. Each edge translates these once, and shows no traceback.

TellwhyError            a command prints it and exits 2
├── SetupError          the config, the environment or the machine
├── InputError          an argument, a query or a file; HTTP 400
│   ├── NotFound        HTTP 404
│   └── Conflict        HTTP 409
└── StoreUnavailable    HTTP 503
"""


class TellwhyError(Exception):
    """Its text names the cause and the fix, and quotes no secret."""


class SetupError(TellwhyError):
    """The config, the environment or the machine must be changed."""


class InputError(TellwhyError):
    """What was asked for, or handed in, is wrong."""


class NotFound(InputError):
    """It names something that does not exist."""


class Conflict(InputError):
    """It would take a name, an id or a key that is in use."""


class StoreUnavailable(TellwhyError):
    """The database is down, locked, full or damaged. The same call may work later."""


def missing_extra(feature: str, extra: str) -> SetupError:
    return SetupError(
        f"{feature} needs the {extra} extra. In a clone of tellwhy, run: pip install '.[{extra}]'"
    )
