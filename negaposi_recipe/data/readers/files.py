"""Selects the reader of a file by its suffix."""

import io
from collections.abc import Collection, Iterator
from pathlib import Path

lazy from fsspec.compression import compr

from negaposi_recipe.data.options import DEFAULT_OPTIONS, ReadOptions
from negaposi_recipe.data.readers.arrow import read_parquet_rows
from negaposi_recipe.data.readers.json_rows import read_json_rows
from negaposi_recipe.data.readers.record import RawRow, normalize_column_name
from negaposi_recipe.data.readers.tables import read_delimited_rows, read_workbook_rows
from negaposi_recipe.utils.errors import UserError, get_first_line
from negaposi_recipe.utils.filesystem import decode_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
MAX_FILE_BYTES = 2**32  # after decompression


def split_suffix(path: Path) -> tuple[str, str]:
    """Return the stem and the lowercased format suffix of `path`, ignoring a compression suffix."""
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return path.stem, path.suffix.lower()


def read_file_rows(
    path: Path, known_columns: Collection[str], options: ReadOptions = DEFAULT_OPTIONS
) -> Iterator[RawRow]:
    """`known_columns` distinguishes a table's header from title lines above it."""
    _, suffix = split_suffix(path)
    path.stat()  # report a missing file before an unsupported suffix
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: unsupported file type. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return read_parquet_rows(path)
    mapped = [normalize_column_name(column) for column in (options.column_map or {}).values() if column]
    known = {*known_columns, *mapped, *(column.partition(".")[0] for column in mapped)}
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook_rows(path, _read_bytes(path), known, options.subset)
    text = decode_text(_read_bytes(path), path, options.encoding)
    if suffix in (".csv", ".tsv"):
        return read_delimited_rows(path, text, known, suffix == ".tsv", allows_short_rows=options.data_version == 1)
    return read_json_rows(path, text)


def _read_bytes(path: Path) -> bytes:
    compression, buffer = COMPRESSIONS.get(path.suffix.lower()), io.BytesIO()
    with path.open("rb") as raw:
        try:
            file = compr[compression](raw, mode="rb")
            while max(buffer.tell(), path.stat().st_size) <= MAX_FILE_BYTES and buffer.write(file.read(2**24)):
                pass
        except Exception as error:  # each codec has its own exception type
            if not compression or isinstance(error, MemoryError):
                raise
            raise UserError(f"{path}: not a complete {compression} file ({get_first_line(error)}).") from None
    if max(buffer.tell(), path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(f"{path}: a text file may have {MAX_FILE_BYTES // 2**30} GiB at most. Save it as Parquet.")
    return buffer.getvalue()
