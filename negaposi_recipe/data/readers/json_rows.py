"""JSON and JSON Lines. `json.load` alone would give no line numbers for the items of an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from negaposi_recipe.data.readers.record import NumberText, RawRow
from negaposi_recipe.utils.errors import UserError

_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a field is given twice")
    return record


# pandas writes NaN for missing values.
_DECODER = json.JSONDecoder(
    parse_float=NumberText, parse_constant=lambda _: None, object_pairs_hook=_reject_duplicate_keys
)


def read_json_rows(path: Path, text: str) -> Iterator[RawRow]:
    """Yield each item of an array, or each of several concatenated values, whatever the file's suffix is."""

    def skip_whitespace(position: int) -> int:
        return _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]

    newline = "\n" if "\n" in text else "\r"
    line, counted_position, position, in_array = 1, 0, skip_whitespace(0), False
    while position < len(text):
        line += text.count(newline, counted_position, position)
        counted_position = position
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, skip_whitespace(position + 1)
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            error_position, line_end = getattr(error, "pos", position), text.find(newline, position) % (len(text) + 1)
            # In JSON Lines, the next line is the next record, even if the decoder failed there.
            is_one_line = not in_array and text[line_end + 1 : line_end + 2] in ("{", "", "\n", "\r")
            error_line = line if is_one_line else line + text.count(newline, position, error_position)
            value, position = (
                UserError(f"{path}, line {error_line}: not valid JSON ({getattr(error, 'msg', error)})."),
                line_end,
            )
            if not is_one_line:
                raise value from None
        yield f"{path}, line {line}", value
        position = skip_whitespace(position)
        position = skip_whitespace(position + text.startswith(",", position))
    if in_array:
        raise UserError(f"{path}, line {line}: the list is never closed. The file may be truncated.")
