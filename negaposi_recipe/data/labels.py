"""Decides whether a reply is good or bad, and where its errors are."""

from typing import Any, NamedTuple

from negaposi_recipe.data.marks import find_marks, remove_marks
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.readers.record import Cell, Record
from negaposi_recipe.data.replies import flatten_reply, is_structured
from negaposi_recipe.data.spans import LabeledSpan, read_spans
from negaposi_recipe.types import Message, Negative

_LABELS = dict.fromkeys(["true", "1", "1.0", "yes", "good"], True) | dict.fromkeys(
    ["false", "0", "0.0", "no", "bad"], False
)


class LabeledReply(NamedTuple):
    message: Message
    spans: list[LabeledSpan] | None = None  # None if the record does not locate errors

    @property
    def text(self) -> str:
        return flatten_reply(self.message) if self.message.extras else self.message.content


def locate_errors(record: Record, field: str, message: Message, spans: Any, options: ReadOptions) -> LabeledReply:
    """Take errors from `spans`, the reply's part of `error_spans`, or else from marks in its text."""
    if spans is not None and (spans or options.data_version > 1):
        cell = record.fields.get(field)
        stored_text = (
            cell.original
            if isinstance(cell, Cell) and cell == message.content and options.data_version > 1
            else message.content
        )
        return LabeledReply(message, read_spans(record, spans, message, stored_text, options))
    reply = LabeledReply(message)
    if not find_marks(record, field, reply.text, options.marks):
        return reply
    message, marked = remove_marks(message)
    return LabeledReply(message, [LabeledSpan(*span) for span in marked])


def read_label(record: Record) -> bool | None:
    """Return TRL's `label`: whether the record's only reply is good."""
    if "label" not in record.fields and "label" not in record.empty_cells:
        return None
    value = record.fields.get("label", "")
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise record.make_error(
            "label",
            f"expected true or false, found {repr(value)[:60]}. "
            "If it does not grade the reply, set dataset.column_map.label=null",
        )
    return label


def apply_label(record: Record, reply: LabeledReply) -> LabeledReply:
    """Return the record's only reply, which has spans if and only if it is bad."""
    label = read_label(record)
    if label and reply.spans:
        raise record.make_error(
            "label", "true, but the reply has marked errors. If [[ ]] is text, set dataset.marks=false"
        )
    return mark_whole_reply(reply) if label is False and not reply.spans else reply


def mark_whole_reply(reply: LabeledReply) -> LabeledReply:
    return reply._replace(spans=[LabeledSpan(0, len(reply.text))])


def convert_to_negative(reply: LabeledReply, prompt_length: int | None) -> Negative:
    """Remove an implicit prompt of `prompt_length` characters or, if that is None, surrounding whitespace."""
    if is_structured(reply.message):
        text, start, message = reply.text, 0, reply.message
    elif prompt_length is None:
        text, start, message = reply.text.strip(), len(reply.text) - len(reply.text.lstrip()), None
    else:
        text, start, message = reply.text[prompt_length:], prompt_length, None
    if reply.spans is None:
        return Negative(text, None, message)
    spans = tuple(
        (min(max(span.start - start, 0), len(text)), min(max(span.end - start, 0), len(text))) for span in reply.spans
    )
    weights, labels = tuple(span.weight for span in reply.spans), tuple(span.label or "" for span in reply.spans)
    return Negative(text, spans, message, weights if set(weights) - {1} else None, labels if any(labels) else None)
