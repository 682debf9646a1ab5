"""The one error that commands report without a traceback."""


class SetupError(Exception):
    """Bad usage, config or input. Its text names the cause and the fix; a command exits 2."""


def missing_extra(feature: str, extra: str) -> SetupError:
    return SetupError(
        f"{feature} needs the {extra} extra. In a clone of tellwhy, run: pip install '.[{extra}]'"
    )
