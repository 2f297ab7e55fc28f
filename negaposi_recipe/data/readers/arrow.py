"""Parquet files, `datasets.Dataset` objects and lists of records."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy from pyarrow import parquet

from negaposi_recipe.data.readers.record import RawRow
from negaposi_recipe.utils.errors import UserError, get_first_line


def read_parquet_rows(path: Path) -> Iterator[RawRow]:
    try:
        file = parquet.ParquetFile(path)
        row_type = pyarrow.struct(file.schema_arrow)
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        yield from (
            (f"{path}, row {number}", _remove_padding(_decode_json(row, row_type)))
            for number, row in enumerate(rows, 1)
        )
    except pyarrow.ArrowInvalid as error:
        raise UserError(f"{path}: not a Parquet file ({get_first_line(error)}).") from None


def list_python_rows(records: Any, name: str) -> Iterator[RawRow]:
    """Yield the rows of a `datasets.Dataset` or another iterable of records."""
    if (
        isinstance(records, str | bytes | Path | Mapping)
        or not isinstance(records, Iterable)
        or hasattr(records, "iloc")
    ):
        raise UserError(f"{name} must be a list of dicts or a datasets.Dataset, got {type(records).__name__}.")
    convert = _remove_padding if hasattr(records, "features") else lambda row: row
    return ((f"{name}, row {number}", convert(row)) for number, row in enumerate(records, 1))


def _decode_json(value: Any, value_type: Any) -> Any:
    """Parse the values of Arrow's JSON extension type, which `datasets` writes for columns of mixed shapes."""
    if isinstance(value, str) and getattr(value_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(value_type):
        return {item.name: _decode_json(value[item.name], item.type) for item in value_type}
    if isinstance(value, list) and hasattr(value_type, "value_type"):
        return [_decode_json(item, value_type.value_type) for item in value]
    return value


def _remove_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Remove nulls from nested objects. Arrow adds them for every key that another row has."""

    def remove_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: remove_nulls(item) for key, item in value.items() if item is not None}
        return [remove_nulls(item) for item in value] if isinstance(value, list) else value

    return {key: remove_nulls(value) for key, value in row.items()}
