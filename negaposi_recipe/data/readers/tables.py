"""CSV, TSV and workbooks."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

lazy from python_calamine import CalamineError, CalamineWorkbook

from negaposi_recipe.data.readers.record import MAX_RECORD_LENGTH, TOO_LONG_MESSAGE, Cell, RawRow, normalize_column_name
from negaposi_recipe.utils.errors import UserError, get_first_line

_MAX_HEADER_LINE = 30
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
NumberedRow = tuple[int, list[Any]]


def read_delimited_rows(
    path: Path, text: str, known_columns: set[str], prefers_tabs: bool, allows_short_rows: bool
) -> Iterator[RawRow]:
    """`known_columns` distinguishes the header from title lines above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))
    lines = [line.removeprefix("\ufeff") for line in _LINE.findall(text)]  # concatenated files keep their marks
    candidates = {
        (index, delimiter): [cell.strip().strip('"') for cell in line.split(delimiter)]
        for index, line in enumerate(lines[:_MAX_HEADER_LINE])
        for delimiter in ("\t,;|" if prefers_tabs else ",;\t|")
    }
    if (found := _find_header(candidates, known_columns)) is None:
        raise _make_header_error(f"{path}, line 1", known_columns, text)
    start, delimiter = found
    rows = _parse_quoted(path, lines, start, delimiter)
    if delimiter == "\t" and '"' in text:
        rows = _select_tsv_reading(path, lines, start)
    return _build_rows(f"{path}, line", rows, known_columns, delimiter, allows_short_rows)


def read_workbook_rows(path: Path, data: bytes, known_columns: set[str], sheet_name: str | None) -> Iterator[RawRow]:
    """Read the one sheet that has a header with `known_columns`, or the sheet `sheet_name`."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet_name] if sheet_name else workbook.sheet_names
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in names
        }
    except CalamineError as error:
        raise UserError(f"{path}: cannot read the workbook ({get_first_line(error)}).") from None
    starts = {
        name: _find_header(dict(enumerate(rows[:_MAX_HEADER_LINE])), known_columns, min_count=1 + (len(sheets) > 1))
        for name, rows in sheets.items()
    }
    tables = {name: start for name, start in starts.items() if start is not None}
    if not tables:
        raise _make_header_error(f"{path}, row 1", known_columns, " ".join(map(str, next(chain(*sheets.values()), []))))
    if len(tables) > 1:
        raise UserError(f"{path} has records in the sheets {', '.join(tables)}. Select one with dataset.subset.")
    ((name, start),) = tables.items()
    rows = (
        (number, list(map(_convert_workbook_cell, row))) for number, row in enumerate(sheets[name][start:], start + 1)
    )
    return _build_rows(f"{path}, sheet {name}, row", rows, known_columns, None, True)


def _convert_workbook_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value) if isinstance(value, int) else value


def _find_header[Key](candidates: dict[Key, list[Any]], known_columns: set[str], min_count: int = 1) -> Key | None:
    """Return the first of the candidate rows with the most known column names."""
    counts = {
        key: len(known_columns & {normalize_column_name(str(cell)[:100]) for cell in cells})
        for key, cells in candidates.items()
    }
    return max(counts, key=counts.__getitem__) if max(counts.values(), default=0) >= min_count else None


def _make_header_error(location: str, known_columns: set[str], text: str) -> UserError:
    return UserError(
        f"{location}: no header with known columns ({', '.join(sorted(known_columns))}); the file starts with "
        f"{text.lstrip()[:80].partition(chr(10))[0]!r}. "
        "Rename the columns or, for training data, set dataset.column_map."
    )


def _parse_quoted(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[NumberedRow]:
    header = lines[start].split(delimiter)
    # Some programs put a space after each delimiter. Elsewhere a leading space is part of the text.
    is_padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, strict=True, skipinitialspace=is_padded)
    separator = re.compile(re.escape(delimiter) + ("" if is_padded else "(?! )"))
    while True:
        number = start + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = TOO_LONG_MESSAGE if "field limit" in str(error) else "a quotation mark is not closed or doubled"
            raise UserError(f"{path}, line {number}: {problem} ({error}).") from None
        if cells is None:
            return
        physical = lines[number - 1 : start + reader.line_num]
        if (
            len(physical) > 1
            and len(header) > 1
            and all(len(separator.findall(line)) == len(header) - 1 for line in physical)
        ):
            raise UserError(
                f"{path}, line {number}: a quoted cell spans {len(physical)} lines that each fit the header as a row. "
                "Close or double a stray quotation mark; if it is one cell, save the data as JSON Lines."
            )
        yield number, cells


def _select_tsv_reading(path: Path, lines: list[str], start: int) -> Iterator[NumberedRow]:
    """Spreadsheets quote the cells of a TSV file, and most scripts do not."""
    literal = [
        (number, line.rstrip("\r\n").split("\t"))
        for number, line in enumerate(lines[start:], start + 1)
        if line.strip()
    ]
    if lines[start].startswith('"') or any(len(cells) != len(literal[0][1]) for _, cells in literal):
        return _parse_quoted(path, lines, start, "\t")
    quoted = [(number, cell) for number, cells in literal for cell in cells if cell.startswith('"')]
    if not all(re.fullmatch(r'"([^"]|"")*+"', cell) for _, cell in quoted):
        return iter(literal)
    for number, cell in quoted:
        if not re.search(r'[",;]|^\s|\s$|^$', cell[1:-1]):  # a spreadsheet would not have quoted it
            raise UserError(
                f"{path}, line {number}: the quotation marks around {cell[:40]} may be text or quoting. "
                "Remove them, triple them to keep them, or save the file as CSV."
            )
    return _parse_quoted(path, lines, start, "\t")


def _build_rows(
    prefix: str, rows: Iterator[NumberedRow], known_columns: set[str], delimiter: str | None, allows_short_rows: bool
) -> Iterator[RawRow]:
    number, cells = next(rows)
    header = [normalize_column_name(cell) for cell in cells]
    for name in known_columns:
        if header.count(name) > 1:
            raise UserError(f"{prefix} {number}: the column {name} occurs twice.")
    width = max(index for index, name in enumerate(header, 1) if name)
    for number, cells in rows:
        is_header = all(
            name == normalize_column_name(str(cell)[:100]) for name, cell in zip(header, cells, strict=False)
        )
        if not any(str(cell).strip() for cell in cells) or (is_header and len(cells) >= width):
            continue
        location = f"{prefix} {number}"
        if any(str(cell).strip() for cell in cells[width:]) or (len(cells) < width and not allows_short_rows):
            advice = (
                f"Quote cells that contain {delimiter!r} or a line break, and keep empty cells"
                if delimiter
                else "Name every column"
            )
            yield location, UserError(f"{location}: {len(cells)} cells under a header of {width}. {advice}.")
        else:
            yield (
                location,
                {
                    name: Cell(cell) if isinstance(cell, str) else cell
                    for name, cell in zip(header, cells, strict=False)
                    if name
                },
            )
