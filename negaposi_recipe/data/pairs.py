"""Parses a record with one context, at most one good reply and any number of bad replies."""

import re
from typing import Any

import regex
from rapidfuzz.distance import Prefix

from negaposi_recipe.data.contexts import TextOrTurns, join_context, read_context
from negaposi_recipe.data.fields import Turns, read_messages, read_text_or_messages
from negaposi_recipe.data.labels import (
    LabeledReply,
    apply_label,
    convert_to_negative,
    locate_errors,
    mark_whole_reply,
    read_label,
)
from negaposi_recipe.data.marks import make_marks_error
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.readers.record import Cell, Record
from negaposi_recipe.data.spans import is_span_list_per_reply
from negaposi_recipe.nlp.segmentation import UNSPACED
from negaposi_recipe.types import Example, Message, Negative

_WORD_START = regex.compile(rf"\s+|(?<={UNSPACED})")


class SkippedRecord(Exception):
    """A valid record with nothing to train on. The message is the reason."""


def read_pair(record: Record, field: str, unused_columns: set[str], options: ReadOptions) -> Example:
    """Parse `record`, whose good or only reply is in `field`."""
    context, first = read_context(record), read_text_or_messages(record, field)
    is_blank = field in record.empty_cells or (isinstance(first, str) and not first.strip())
    good_turns = None if first is None or is_blank else _read_reply(record, field, first)
    bad_values, span_lists = _list_rejected(record, first, context, options)
    bad_turns = [_read_reply(record, "rejected", value) for value in bad_values]
    bad = [
        locate_errors(record, "rejected", turns[-1], spans, options)
        for turns, spans in zip(bad_turns, span_lists, strict=True)
    ]
    good = good_turns and locate_errors(
        record, field, good_turns[-1], None if bad else record.read_structured("error_spans"), options
    )
    if good and not bad:
        good = apply_label(record, good)
        good, bad = (None, [good]) if good.spans else (good, [])
    elif good:
        if good.spans:
            raise make_marks_error(record, field, "the good reply has [[ ]]")
    elif is_blank and any(reply.spans is None for reply in bad) and read_label(record) is not False:
        raise SkippedRecord(f"records with an empty {field} and no marked error")
    else:
        bad = [mark_whole_reply(reply) if reply.spans is None else reply for reply in bad]
    if bad and not good and not any(reply.spans for reply in bad):
        raise SkippedRecord("records with no good reply and no marked error")

    histories = [turns[:-1] for turns in (good_turns or (), *bad_turns) if len(turns) > 1]
    if any(history != histories[0] for history in histories):
        raise SkippedRecord("pairs that part before their last message")
    prompt_length: int | None = None
    if isinstance(first if good_turns else next(iter(bad_values), None), list):
        context = join_context(
            context, tuple(turn._replace(content=turn.content.strip()) for turn in next(iter(histories), ()))
        )
    elif context is None and "prompt" not in record.columns:
        context, prompt_length = _find_implicit_prompt(record, good or None, bad, unused_columns, options)
    elif isinstance(context, str):
        replies = [good] if good else bad
        has_separator = context[-1:].isspace() or not replies or replies[0].text[:1].isspace()
        is_raw = options.prompt_format == "raw" or (
            options.prompt_format == "auto" and has_separator and "system" not in record.fields
        )
        context, prompt_length = (context, 0) if is_raw else ((Message("user", context.strip()),), None)
    if context is None:
        raise record.make_error("prompt", "missing, and so is history. Set dataset.column_map if it has another name")

    response = convert_to_negative(good, prompt_length) if good else Negative("")
    if (good and not response.text.strip()) or (is_blank and not bad):
        raise record.make_error(field, "empty")
    negatives = tuple(convert_to_negative(reply, prompt_length) for reply in bad)
    history, prompt = ((), context) if isinstance(context, str) else (context, None)
    return Example("", "", response.text, history, prompt, rejected=negatives, response_message=response.message)


def _read_reply(record: Record, field: str, value: Any) -> Turns:
    """Return the reply as its last message. Its content is not stripped, because `error_spans` index it."""
    if not isinstance(value, list):
        return (Message("assistant", record.read_text(field, value)),)
    turns = read_messages(record, field, value, strip=False)
    if turns[-1].role != "assistant":
        raise record.make_error(field, "the last message must be the assistant's")
    return turns


def _list_rejected(record: Record, good: Any, context: Any, options: ReadOptions) -> tuple[list[Any], list[Any]]:
    """Return the bad replies, and each one's part of `error_spans`."""
    stored, spans = record.fields.get("rejected"), record.read_structured("error_spans")
    value = read_text_or_messages(record, "rejected")
    if isinstance(value, Cell) and options.rejected_format != "text":
        is_literal = options.rejected_format == "auto" and isinstance(good, str) and good.lstrip().startswith("[")
        value = value if is_literal else record.read_structured("rejected")
    if not isinstance(value, list) or any(isinstance(item, dict) for item in value):
        return ([], []) if value is None else ([value], [spans])
    is_certain = (
        options.rejected_format == "list"
        or options.data_version == 1
        or is_span_list_per_reply(spans)
        or len(value) == 0
    )
    if isinstance(stored, Cell) and not is_certain and all(isinstance(item, str) for item in value):
        has_code = isinstance(good, str) and good.lstrip().startswith(("{", "`"))
        if has_code or re.search(r"(?i)\b(json|lists?|arrays?)\b", str(context)):
            raise record.make_error(
                "rejected",
                "could be several replies, or one reply that is a list. Set dataset.rejected_format to list or text",
            )
    if spans in (None, []):
        spans = [spans] * len(value)
    if not isinstance(spans, list) or len(spans) != len(value):
        raise record.make_error("error_spans", f"expected one list of spans for each of {len(value)} rejected replies")
    pairs = [(item, item_spans) for item, item_spans in zip(value, spans, strict=True) if item is not None]
    return [item for item, _ in pairs], [item_spans for _, item_spans in pairs]


def _find_implicit_prompt(
    record: Record, good: LabeledReply | None, bad: list[LabeledReply], unused_columns: set[str], options: ReadOptions
) -> tuple[TextOrTurns | None, int | None]:
    """Return the context of a record without one, and the length of the replies' prefix that it takes."""
    is_mapped = bool(options.column_map and options.column_map.get("knowledge"))
    if "knowledge" in record.fields and options.data_version > 1 and (is_mapped or not unused_columns):
        return (), None
    for name in sorted(name for name in unused_columns if " " in str(record.fields.get(name, "")).strip()):
        raise record.make_error("prompt", f"missing. If it is {name}, set dataset.column_map.history={name}")
    if not good or not bad:
        return None, None
    prefix = good.text[: min(Prefix.similarity(good.text, reply.text) for reply in bad)]
    length = max((match.start() for match in _WORD_START.finditer(prefix)), default=0)
    return prefix[:length] or None, length
