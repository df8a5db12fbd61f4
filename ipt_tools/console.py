"""What the commands share: messages on stderr, exit statuses and argument types."""

import argparse
import sys

lazy from tqdm import tqdm

from ipt_tools.formatting import escape_control_characters

USER_ERROR_STATUS = 2


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1, for argparse's `type=`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer above 0, got {text!r}")
    return int(text)


def parse_nonnegative_int(text: str) -> int:
    """Parse `text` as an integer of at least 0, for argparse's `type=`."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, got {text!r}")
    return int(text)


def print_to_stderr(message: object) -> None:
    """Print `message` above any progress bar, with control characters escaped."""
    lines = [escape_control_characters(line) for line in str(message).split("\n")]
    tqdm.write("\n".join(lines), file=sys.stderr)


def format_user_error(error: BaseException) -> str:
    """The message for an `error` that the user can fix, or "" if `error` is a bug."""
    # The type is compared by name, since torch is slow to import.
    if type(error).__name__ == "OutOfMemoryError":
        return "the GPU ran out of memory: free some, lower the batch size, or pass --device cpu"
    if isinstance(error, ImportError | OSError | ValueError):
        return str(error)
    return ""


def report_user_error(error: Exception) -> int:
    """Print `error` in one line and return the exit status. If it is a bug, raise it again."""
    message = format_user_error(error)
    if not message:
        raise error
    print_to_stderr(f"error: {message}")
    return USER_ERROR_STATUS
