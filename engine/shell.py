"""Commands that a message asks the user to type."""

import re
import shlex
import sys
from os import PathLike


def quoted(argument: str | PathLike[str]) -> str:
    """As one argument for this system's shell. Windows' cmd.exe takes a single quote for part of the text."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
