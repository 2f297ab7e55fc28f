"""A row with normalized field names, and the types of its values."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from typing import Any, Self

from negaposi_recipe.utils.errors import UserError, suggest_nearest

MAX_RECORD_LENGTH = 1_000_000  # characters
TOO_LONG_MESSAGE = f"a record may have {MAX_RECORD_LENGTH:,} characters at most"
_SURROGATE = re.compile("[\ud800-\udfff]")
RawRow = tuple[str, Any]  # its location, and a dict, or the `UserError` of an invalid row
ErrorHandler = Callable[[str, UserError], None]  # takes a row's location and its error


class Cell(str):
    """Text from a table cell, which may encode a list. CRLF is converted to LF."""

    original: str  # as stored, which is what span offsets index

    def __new__(cls, text: str) -> Self:
        cell = super().__new__(cls, text.replace("\r\n", "\n").replace("\r", "\n"))
        cell.original = text
        return cell


class NumberText(str):
    """A JSON number as it was written, so that the reply 1.50 does not become 1.5."""


@dataclass
class Record:
    location: str
    fields: dict[str, Any]  # without nulls
    columns: set[str]
    empty_cells: Collection[str] = ()  # not in `fields`

    def make_error(self, field: str, problem: str) -> UserError:
        return UserError(f"{self.location}, field {field}: {problem}.")

    def read_text(self, field: str, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
            hint = "; format the cell as text and type it again" if isinstance(value, date | time | timedelta) else ""
            raise self.make_error(field, f"expected text, found {repr(value)[:60]}{hint}")
        if _SURROGATE.search(text := str(value)):
            raise self.make_error(field, "contains an unpaired surrogate")
        return text

    def read_structured(self, field: str) -> Any:
        """Return a field that may be a list. A cell is parsed as JSON, or as the Python literal that pandas writes."""
        value = self.fields.get(field)
        if not isinstance(value, Cell) or not re.match(r"""\s*\[\s*(["'{\[]|array\(|\]\s*$)""", value):
            return value
        if "]" in value and not value.rstrip().endswith(("]", ",")):  # text that only starts with a list
            return value
        return self.parse_literal(field, value)

    def parse_literal(self, field: str, text: str) -> Any:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # NumPy prints lists without commas, which Python would read as one long string.
            if not re.search(r"""(?<!\\)['"]\s+['"]""", text):
                return ast.literal_eval(text.strip())
        raise self.make_error(field, 'starts like a list or an object but is not one; write JSON, as in ["a", "b"]')


@functools.lru_cache(4096)
def normalize_column_name(column: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


def raise_error(_: str, error: UserError) -> None:
    raise error


def build_records(
    rows: Iterable[RawRow],
    column_map: Mapping[str, str | None] | None = None,
    on_error: ErrorHandler = raise_error,
    require_columns: bool = True,
) -> Iterator[Record]:
    """Normalize the column names of `rows` and apply `column_map`.

    Args:
        rows: The raw rows.
        column_map: `{record field: column}`. A dotted path selects a nested value, and None ignores the field.
        on_error: Called for each invalid row, which is then skipped.
        require_columns: If False, an entry of `column_map` applies only to records that have its column.
    """
    paths = {name: normalize_column_name(column) for name, column in (column_map or {}).items() if column}
    unseen, columns = set(paths.values()), set[str]()
    for location, row in rows:
        if error := _find_row_error(location, row):
            on_error(location, error)
            continue
        values = {normalize_column_name(key): value for key, value in row.items()}
        if column_map:
            found = {name: value for name, path in paths.items() if (value := _select_path(values, path)) is not ...}
            unseen -= {paths[name] for name in found}
            if unseen:
                columns.update(_list_paths(values))
            if require_columns and not found.keys() & _REPLY_FIELDS:  # report the error against column_map
                _check_columns(unseen & {paths.get(name, "") for name in _REPLY_FIELDS}, columns)
            removed = {*column_map} if require_columns else {*found, *(column_map.keys() - paths.keys())}
            removed |= {paths[name] if paths[name] in values else paths[name].partition(".")[0] for name in found}
            values = {key: value for key, value in values.items() if key not in removed} | found
        empty_cells = [key for key, value in values.items() if isinstance(value, Cell) and not value.strip()]
        yield Record(
            location,
            {k: v for k, v in values.items() if v is not None and k not in empty_cells},
            set(values),
            empty_cells,
        )
    if require_columns and columns:
        _check_columns(unseen, columns)


_REPLY_FIELDS = {"chosen", "response", "completion", "rejected", "messages"}


def _find_row_error(location: str, row: Any) -> UserError | None:
    if isinstance(row, UserError):
        return row
    if not isinstance(row, dict):
        return UserError(f"{location}: expected a record with named fields, found {repr(row)[:60]}.")
    if len(set(map(normalize_column_name, row))) < len(row):
        return UserError(f"{location}: two fields have the same name, ignoring case and spaces.")
    size, stack = 0, [(row, 0)]
    while stack:
        item, depth = stack.pop()
        if depth > 50:
            return UserError(f"{location}: values may be nested 50 levels deep at most.")
        for child in item.values() if isinstance(item, dict) else item:
            if isinstance(child, str):
                size += len(child)
            elif isinstance(child, list | dict):
                stack.append((child, depth + 1))  # type: ignore[arg-type]
    return UserError(f"{location}: {TOO_LONG_MESSAGE}.") if size > MAX_RECORD_LENGTH else None


def _select_path(value: Any, path: str) -> Any:
    """Return the value at the dotted `path`, or `...` if there is none."""
    if isinstance(value, Cell) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(UserError):
            value = Record("", {}, set()).parse_literal("", value)
    if not isinstance(value, dict | list):
        return ...
    children = {
        normalize_column_name(key): item
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
    }
    head, _, rest = path.partition(".")
    return children[path] if path in children else _select_path(children.get(head), rest) if rest else ...


def _list_paths(values: dict[str, Any]) -> list[str]:
    nested = (
        f"{key}.{normalize_column_name(name)}"
        for key, value in values.items()
        if isinstance(value, dict)
        for name in value
    )
    return [*values, *nested]


def _check_columns(missing: set[str], columns: set[str]) -> None:
    for path in sorted(missing):
        raise UserError(f"dataset.column_map names {path}, which the data lacks. {suggest_nearest(path, columns)}")
