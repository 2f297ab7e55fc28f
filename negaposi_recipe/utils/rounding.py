"""Rounding of tensor sizes."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def round_to_bucket(value: int, minimum_step: int, steps_per_doubling: int = 1) -> int:
    """Round up to one of `steps_per_doubling` sizes per power of two, at least `minimum_step` apart."""
    return round_up(value, max(minimum_step, 2 ** (value - 1).bit_length() // (2 * steps_per_doubling)))
