"""Terminal output, with control characters in user or model text escaped."""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any

lazy from tqdm import tqdm

# Control characters other than tab and newline, and the overrides of text direction.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_result(text: str = "") -> None:
    """Print `text` to stdout, on rank 0 only."""
    if _is_main_process():
        print(escape_control_characters(text), flush=True)


def log_info(text: str) -> None:
    """Print `text` to stderr, on rank 0 only."""
    if _is_main_process():
        log_warning(text)


def log_warning(text: str) -> None:
    """Print `text` to stderr, on any rank."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def track_progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """Wrap `items` in a tqdm bar that appears after one second and redraws rarely if stderr is not a terminal."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, description, delay=1, mininterval=interval, disable=not _is_main_process(), **options)
