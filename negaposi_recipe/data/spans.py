"""Parses `error_spans`: offsets, objects or quoted text."""

import contextlib
import math
import re
from typing import Any, NamedTuple

from rapidfuzz.distance import DamerauLevenshtein

from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.readers.record import NumberText, Record, normalize_column_name
from negaposi_recipe.data.replies import REASONING_KEYS, flatten_reply
from negaposi_recipe.types import Message, Span


class LabeledSpan(NamedTuple):
    start: int
    end: int
    weight: float = 1.0
    label: str | None = None


def is_span_list_per_reply(value: Any) -> bool:
    """Return whether `value` is a list of span lists, as opposed to a list of spans."""
    items = [item for item in value if item is not None] if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, list) and not any(map(_parse_offset, item[:1])) for item in items)


def read_spans(record: Record, value: Any, reply: Message, stored_text: str, options: ReadOptions) -> list[LabeledSpan]:
    """Parse the spans of one reply, as offsets into its flat text. Spans of weight 0 are dropped.

    Args:
        record: For error messages.
        value: A list of spans, or one span that is an object or a text.
        reply: The reply.
        stored_text: Its content as stored, which offsets index. It may have CRLF where `reply` has LF.
        options: Gives `span_label_field` and `span_weights`.
    """
    spans = (
        _read_span(record, item, reply, stored_text, options)
        for item in (value if isinstance(value, list) else [value])
    )
    return [span for span in spans if span.weight]


def _read_span(record: Record, item: Any, reply: Message, stored_text: str, options: ReadOptions) -> LabeledSpan:
    if isinstance(item, dict):
        values = {normalize_column_name(key): value for key, value in item.items() if value is not None}
    elif isinstance(item, list | tuple) and len(item) == 2:
        values = {"start": item[0], "end": item[1]}
    else:
        values = {"text": item} if isinstance(item, str) and not isinstance(item, NumberText) else {}
    weight, label = _read_weight(record, values, options)
    if not values.keys() & {"start", "end"} and isinstance(quote := values.get("text"), str) and quote:
        return LabeledSpan(*(_find_quote(record, quote, flatten_reply(reply)) if weight else (0, 0)), weight, label)
    bounds = [_parse_offset(values.get(key)) for key in ("start", "end")]
    if not bounds[0] or not bounds[1]:
        raise record.make_error(
            "error_spans",
            "expected a list of [start, end], of objects with start and end, or of quoted texts; "
            f"found {repr(item)[:60]}",
        )
    start, end = int(bounds[0][1]), int(bounds[1][1])
    text, offset = _select_part(record, values.get("field", "content"), reply, stored_text)
    if not 0 <= start <= end <= len(text):
        raise record.make_error("error_spans", f"[{start}, {end}] is not a range in a reply of {len(text)} characters")
    if "text" in values and str(values["text"]).replace("\r\n", "\n") != text[start:end].replace("\r\n", "\n"):
        raise record.make_error(
            "error_spans",
            f"[{start}, {end}] selects {text[start:end]!r}, not {values['text']!r}. Offsets count code points",
        )
    if text is stored_text and text != reply.content:
        start, end = (len(text[:bound].replace("\r\n", "\n")) for bound in (start, end))
    return LabeledSpan(offset + start, offset + end, weight, label)


def _parse_offset(value: Any) -> re.Match[str] | None:
    return re.fullmatch(r"(-?\d{1,9})(\.0*)?", str(value)) if isinstance(value, int | float | str) else None


def _select_part(record: Record, name: Any, reply: Message, stored_text: str) -> tuple[str, int]:
    """Return the text that a span's offsets index, and its offset in the flat reply."""
    reasoning = [(key, reply.extras[key]) for key in REASONING_KEYS if reply.extras and key in reply.extras]
    parts, offset = {"message": (flatten_reply(reply), 0)}, 0
    for key, text in *reasoning, ("content", stored_text):
        parts[key], offset = (text, offset), offset + len(text) + 1
    if str(name) not in parts:
        raise record.make_error("error_spans", f"a span's field must be one of {', '.join(parts)}, got {name!r}")
    return parts[name]


def _find_quote(record: Record, quote: str, text: str) -> Span:
    start = text.find(quote)
    if start < 0 or text.find(quote, start + 1) >= 0:
        problem = "does not occur" if start < 0 else "occurs more than once"
        raise record.make_error(
            "error_spans", f"{quote[:60]!r} {problem} in the bad reply. Quote text that occurs once, or give offsets"
        )
    return start, start + len(quote)


def _read_weight(record: Record, values: dict[str, Any], options: ReadOptions) -> tuple[float, str | None]:
    label, weight = None, math.nan
    with contextlib.suppress(TypeError, ValueError):
        weight = float(values.get("weight", 1))
    if not 0 <= weight < math.inf:
        raise record.make_error("error_spans", f"weight must be a number >= 0, got {values['weight']!r}")
    if options.span_label_field:
        if (label := values.get(normalize_column_name(options.span_label_field))) is None:
            raise record.make_error("error_spans", f"a span lacks dataset.span_label_field={options.span_label_field}")
        label = record.read_text("error_spans", label).strip()
        weights = {normalize_column_name(name): value for name, value in (options.span_weights or {}).items()}
        if (key := normalize_column_name(label)) not in weights:
            for name in weights:  # a misspelled entry would silently leave its type at weight 1
                if len(name) > 5 and DamerauLevenshtein.distance(name, key) == 1 and not key[-1].isdigit():
                    raise record.make_error(
                        "error_spans",
                        f"dataset.span_weights has {name}, but this type is {label}. Correct it, or list both",
                    )
        weight *= weights.get(key, 1)
    return weight, label
