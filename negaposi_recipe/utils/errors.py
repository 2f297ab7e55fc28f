"""User-facing errors, which end the program with a message instead of a traceback."""

import difflib
import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from negaposi_recipe.utils.logging import log_warning

DISK_FULL_MESSAGE = "The disk is full. Free some space and run the same command again; saved checkpoints are intact."
OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. Lower tokens_per_pass, or set enable_activation_checkpointing=true or lora.rank=8; "
    "saved checkpoints are intact."
)


class UserError(Exception):
    """An error in the user's input or environment. The message states the cause and the fix."""


def suggest_nearest(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the item of `known_names` most similar to `name`."""
    name, known_names = name.lower(), list(known_names)
    match = [key for key in known_names if key.endswith(f".{name}")] or difflib.get_close_matches(
        name, known_names, 1, cutoff=0
    )
    return f"Did you mean {match[0]}?" if match else ""


def get_first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def explain_error(error: BaseException) -> str | None:
    """Return the user-facing message for `error`, or None if it is a bug that needs a traceback."""
    if isinstance(error, UserError):
        return str(error)
    text = str(error).lower()
    # Libraries wrap both errors in their own exception types, so only the message identifies them.
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "no space left on device" in text:
        return DISK_FULL_MESSAGE
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return OUT_OF_MEMORY_MESSAGE
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    # After a failed write, torch.save raises a second error while closing the file.
    if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
        return explain_error(error.__context__)
    return None


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Convert user-facing errors raised in the block to a message on stderr and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover every script
    try:
        yield
    except KeyboardInterrupt:
        log_warning("Interrupted.")
        sys.exit(130)
    except BrokenPipeError:  # as in `negaposi triplets | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if (message := explain_error(error)) is None:
            raise
        log_warning(f"Error: {message}")
        sys.exit(1)
