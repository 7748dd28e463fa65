"""One-line messages to the user."""

import os
import sys


def say(line: str) -> None:
    """Print a line, once among the processes of a job, over whatever progress bar a terminal is showing."""
    if os.environ.get("RANK", "0") == "0":
        erase = "\r\x1b[K" if sys.stdout.isatty() and "ipykernel" not in sys.modules else ""
        print(erase + line, flush=True)


def add_context(error: BaseException, where: str) -> None:
    """Say where an error arose, in its own message where that is plain text. Its type and traceback stay."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{where}",)
    else:
        vars(error).setdefault("__notes__", []).append(where)
