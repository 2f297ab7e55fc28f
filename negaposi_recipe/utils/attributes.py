"""Temporary changes to objects that other libraries own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replace_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute for the duration of the block."""
    is_inherited, previous = name not in vars(owner) and callable(getattr(owner, name)), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if is_inherited else setattr(owner, name, previous)
