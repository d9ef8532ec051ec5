"""Exception types. The command prints the message of a `FlickerlabError` and exits with status 2."""

import re


def translate_to_flags(message: str) -> str:
    """Return a library message as the command prints it.

    The library writes a parameter as `name=` or `name=value` in backticks, and the command shows its flag.

    >>> translate_to_flags("psnr requires `reference=`; pass `align=True`, `cache=False` or `flow='raft'`.")
    'psnr requires --reference; pass --align, --no-cache or --flow raft.'
    """

    def format_flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2].strip("'\"")
        return {"": f"--{name}", "True": f"--{name}", "False": f"--no-{name}"}.get(value, f"--{name} {value}")

    return re.sub(r"`([a-z_]+)=([^`]*)`", format_flag, message)


class FlickerlabError(Exception):
    """Base class of flickerlab's exceptions. The message states the cause and the remedy.

    Example:
        >>> try:
        ...     flickerlab.Result.load("missing.json")
        ... except flickerlab.FlickerlabError as error:
        ...     print(type(error).__name__)
        InputError
    """


class UsageError(FlickerlabError, ValueError):
    """An option or argument is invalid."""


class InputError(FlickerlabError):
    """An input cannot be read completely, or is outside the supported limits."""


class PairingError(InputError):
    """Two clips cannot be aligned in time or space."""


class WeightsError(FlickerlabError):
    """A network's weights are missing or do not match the pinned hash."""


class WriteError(FlickerlabError):
    """An output or temporary file cannot be written."""
