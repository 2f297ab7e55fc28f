"""Reads generations to score, from a table or from plain text files."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from negaposi_recipe.data.fields import read_knowledge, read_messages, read_text_or_messages
from negaposi_recipe.data.readers.files import read_file_rows
from negaposi_recipe.data.readers.record import MAX_RECORD_LENGTH, Record, build_records
from negaposi_recipe.metrics.definitions import METRICS, list_metric_keys
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import compute_digest, read_text

_TEXT_COLUMNS = ("prediction", "reference", "id", "dialogue_id")
_COLUMNS = (*_TEXT_COLUMNS, "knowledge", "prompt", "finished")
_SPEAKER = r"(?:user|assistant|system|bot|human|speaker|wizard|apprentice)[ _]?(?:\d|[ab])?"
_TAG = re.compile(rf"^[ \t]*(?:(?:{_SPEAKER}[ \t]*:|<\|?{_SPEAKER}\|?>:?|\[{_SPEAKER}\]:?)[ \t]*)+", re.I | re.M)
_BOOLEANS = {
    "true": True,
    "1": True,
    "1.0": True,
    "yes": True,
    "false": False,
    "0": False,
    "0.0": False,
    "no": False,
}


class Row(NamedTuple):
    prediction: str
    reference: str
    knowledge: str = ""
    prompt: str = ""
    id: str = ""
    dialogue_id: str = ""
    finished: bool | None = None
    reference_nll: float = 0.0
    reference_tokens: float = 0.0
    sums: dict[str, list[float]] | None = None  # the numerator and denominator of each optional metric


def compute_rows_digest(rows: Iterable[Row]) -> str:
    """Hash `rows`. Those without `sums` hash as in run format 1."""
    return compute_digest(row if row.sums else row[:-1] for row in rows)


def strip_speaker_tags(text: str) -> str:
    """Remove speaker tags, which would match each other and inflate every score."""
    return _TAG.sub("", text).strip()


def read_rows(path: Path) -> list[Row]:
    if not (rows := [_parse_row(record) for record in build_records(read_file_rows(path, _COLUMNS))]):
        raise UserError(f"{path} contains no replies.")
    return rows


def _parse_row(record: Record) -> Row:
    for name in ("prediction", "reference"):
        if name not in record.columns:
            raise record.make_error(name, f"missing; the record has {', '.join(sorted(record.columns)) or 'no field'}")
    texts = {name: record.read_text(name, record.fields.get(name, "")).strip() for name in _TEXT_COLUMNS}
    sums = _parse_sums(record)
    if not texts["reference"] and not sums:  # an example with only bad replies has no reference
        raise record.make_error("reference", "empty, so there is nothing to score against")
    prompt = read_text_or_messages(record, "prompt") or ""
    turns = [turn.content for turn in read_messages(record, "prompt", prompt)] if isinstance(prompt, list) else [prompt]
    texts["prompt"] = "\n".join(record.read_text("prompt", turn) for turn in turns).strip()
    finished = record.fields.get("finished")
    if finished is not None and (finished := _BOOLEANS.get(str(finished).strip().lower())) is None:
        raise record.make_error("finished", "expected true or false")
    likelihood = [_parse_number(record, name) for name in ("reference_nll", "reference_tokens")]
    row = Row(knowledge=read_knowledge(record)[0], finished=finished, **texts)  # type: ignore[arg-type]
    return row._replace(reference_nll=likelihood[0], reference_tokens=likelihood[1], sums=sums)


def _parse_sums(record: Record) -> dict[str, list[float]] | None:
    value = record.fields.get("metric_sums") or {}
    try:
        sums = {
            key: [float(total), float(count)]
            for key, (total, count) in (
                record.parse_literal("metric_sums", value) if isinstance(value, str) else value
            ).items()
        }
        if sums.keys() <= set(list_metric_keys(sums)) - METRICS.keys():
            return sums or None
    except AttributeError, TypeError, ValueError:
        pass
    raise record.make_error("metric_sums", "expected {metric: [sum, count]}, as a run's generations have it")


def _parse_number(record: Record, name: str) -> float:
    try:
        if math.isfinite(number := float(record.fields.get(name, 0))):
            return number
    except TypeError, ValueError:
        pass
    raise record.make_error(name, "expected a number, with a point for decimals")


def read_plain_rows(predictions: Path, references: Path, knowledge: Path | None = None) -> list[Row]:
    """Read one reply per line. An empty line is an empty reply, except at the end of all files."""
    paths = [predictions, references, *([knowledge] if knowledge else [])]
    files = [[line.strip() for line in read_text(path).removesuffix("\n").split("\n")] for path in paths]
    line_counts = [max((n for n, line in enumerate(lines, 1) if line), default=0) for lines in files]
    count = max(line_counts)
    if any(len(lines) < count for lines in files):
        sizes = (f"{path} has {min(len(lines), count)}" for path, lines in zip(paths, files, strict=True))
        raise UserError(f"The files must have a line for each reply, but {' and '.join(sizes)}.")
    if not count:
        raise UserError(f"{predictions} contains no replies.")
    for path, lines in zip(paths, files, strict=True):
        for number, line in enumerate(lines[:count], 1):
            if len(line) > MAX_RECORD_LENGTH:
                raise UserError(f"{path}, line {number}: a reply may have {MAX_RECORD_LENGTH:,} characters at most.")
            if not line and lines is files[1]:
                raise UserError(f"{path}, line {number}: the reference is empty. Check that the files are aligned.")
    return [Row(*line) for line in zip(*(lines[:count] for lines in files), strict=True)]  # type: ignore[arg-type]
