"""Converts users' records to examples."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rapidfuzz.distance import DamerauLevenshtein

from negaposi_recipe.data.fields import read_knowledge, read_messages, read_template_arguments
from negaposi_recipe.data.grouping import assign_dialogue_ids
from negaposi_recipe.data.labels import apply_label, convert_to_negative, locate_errors, read_label
from negaposi_recipe.data.options import DEFAULT_OPTIONS, ReadOptions
from negaposi_recipe.data.pairs import SkippedRecord, read_pair
from negaposi_recipe.data.readers.record import RawRow, Record, build_records
from negaposi_recipe.data.version1 import VERSION1_FIELDS, assign_ids_by_opening, convert_majority_marks, get_opening
from negaposi_recipe.types import Example, Message, Note
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import log_info

_OPTIONAL_FIELDS = ("knowledge", "rejected", "error_spans", "dialogue_id")
_ALIASES = {"conversations": "messages", "conversation_id": "dialogue_id", "documents": "knowledge"}
_REPLY_FIELDS = ("chosen", "response", "completion")
FIELDS = (
    *_REPLY_FIELDS,
    "history",
    "messages",
    "prompt",
    "system",
    "label",
    "tools",
    "chat_template_kwargs",
    "id",
    *_OPTIONAL_FIELDS,
    *_ALIASES,
)
MAX_REJECTED = 100


@dataclass
class RecordReader:
    """Reads records, and collects what it skips.

    If `require_replies` is False, a record may be a context alone, and each record gives one example.
    """

    options: ReadOptions = DEFAULT_OPTIONS
    require_replies: bool = True
    require_columns: bool = True  # see `build_records`
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[Note] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.options.data_version == 1:
            self.options = dataclasses.replace(self.options, marks=False, prompt_format="raw")

    def read_examples(self, rows: Iterable[RawRow]) -> list[Example]:
        """Return the examples of one split. Without `dialogue_id` fields, dialogues are inferred."""
        examples: list[Example] = []
        openings, record_numbers, has_ids = [], [], None
        records = build_records(rows, self.options.column_map, self._handle_error, self.require_columns)
        for number, record in enumerate(records, 1):
            try:
                found = self._read_record(record := self._select_fields(record), number)
                has_id = bool(record.read_text("dialogue_id", record.fields.get("dialogue_id", "")).strip())
                if (has_ids := has_id if has_ids is None else has_ids) != has_id:
                    raise record.make_error("dialogue_id", "give it in every record or in none")
            except SkippedRecord as reason:
                self.notes.append(Note(record.location, f"skipped: {reason}"))
                continue
            except UserError as error:
                self._handle_error(record.location, error)
                continue
            for example in found:
                if example.rejected and examples and examples[-1]._replace(rejected=example.rejected) == example:
                    # Exported triplets have one line per negative, with the same id.
                    examples[-1] = example._replace(rejected=examples[-1].rejected + example.rejected)
                    if len(examples[-1].rejected) > MAX_REJECTED:
                        raise record.make_error("rejected", f"more than {MAX_REJECTED} replies")
                    continue
                examples.append(example)
                record_numbers.append(number)
                if self.options.data_version == 1:
                    openings.append(get_opening(found[-1], "prompt" in record.fields))
        if self.options.data_version == 1:
            return convert_majority_marks(examples if has_ids else assign_ids_by_opening(examples, openings))
        return examples if has_ids else assign_dialogue_ids(examples, record_numbers)

    def _handle_error(self, location: str, error: UserError) -> None:
        if self.options.on_invalid == "error":
            raise error
        log_info(f"Skipped: {error}")
        self.notes.append(Note(location, "skipped: invalid records"))

    def _select_fields(self, record: Record) -> Record:
        """Rename aliases, and rename fields that this record does not use so that they count as unread."""
        renamed = {
            alias: name for alias, name in _ALIASES.items() if alias in record.columns and name not in record.fields
        }
        if self.options.data_version == 1:
            renamed = {name: f"{name} " for name in record.columns.intersection(FIELDS).difference(VERSION1_FIELDS)}
        if not renamed:
            return record
        values = {renamed.get(key, key): value for key, value in record.fields.items()}
        return Record(record.location, values, {renamed.get(key, key) for key in record.columns}, record.empty_cells)

    def _read_record(self, record: Record, number: int) -> list[Example]:
        unused = record.columns.difference(FIELDS)
        for name in unused:
            if (intended := _find_intended_field(name)) and intended not in record.columns:
                raise record.make_error(
                    name, f"unknown. If it is {intended}, rename it or set dataset.column_map.{intended}={name}"
                )
        if unused:
            self.skipped[f"values in fields that are not read ({', '.join(sorted(unused))})"] += len(unused)
        if "messages" in record.fields and not record.fields.keys() & {*_REPLY_FIELDS, "rejected"}:
            found = list(self._read_conversation(record))
        else:
            found = [read_pair(record, self._find_reply_field(record), unused, self.options)]
        name, dialogue_id = (
            record.read_text(key, record.fields.get(key, default))
            for key, default in (("id", number), ("dialogue_id", ""))
        )
        knowledge, triples = read_knowledge(record)
        shared = {
            "dialogue_id": dialogue_id.strip(),
            "knowledge": knowledge,
            "triples": triples,
            "template_arguments": read_template_arguments(record),
        }
        system = record.read_text("system", record.fields.get("system", "")).strip()
        for index, example in enumerate(found):
            if len(example.rejected) > MAX_REJECTED:
                raise record.make_error("rejected", f"more than {MAX_REJECTED} replies")
            if example.prompt is not None and (system or shared["template_arguments"]):
                raise record.make_error(
                    "prompt", "a raw prompt has no system message or tools. Set dataset.prompt_format=chat"
                )
            if system and Message("system", system) not in example.history:
                example = example._replace(history=(Message("system", system), *example.history))
            found[index] = example._replace(id=name if len(found) == 1 else f"{name}-{index + 1}", **shared)  # type: ignore[arg-type]
        return found

    def _find_reply_field(self, record: Record) -> str:
        """Return the field of the good or only reply."""
        present = [name for name in _REPLY_FIELDS if name in record.fields] or [
            name for name in _REPLY_FIELDS if name in record.columns
        ]
        if present[:1] and (present[0] in record.fields or "rejected" in record.fields):
            return present[0]
        if "rejected" in record.fields or (not self.require_replies and record.columns & {"history", "prompt"}):
            return ""
        if present or "rejected" in record.columns:
            raise record.make_error([*present, "rejected"][0], "empty")
        hint = ' If pandas wrote this, use orient="records".' if dict in map(type, record.fields.values()) else ""
        raise UserError(
            f"{record.location}: expected history and response, or messages, or prompt and chosen; found "
            f"{', '.join(sorted(record.columns)) or 'no field'}. Set dataset.column_map for other names.{hint}"
        )

    def _read_conversation(self, record: Record) -> Iterator[Example]:
        """Yield an example for each assistant turn. `label` and `error_spans` apply to the last one."""
        messages, options = record.read_structured("messages"), self.options
        turns = list(read_messages(record, "messages", messages, strip=False))
        if options.data_version == 1:
            turns = [Message(turn.role, turn.content) for turn in turns]
        indices = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if not indices and self.require_replies:
            raise record.make_error("messages", "no message is the assistant's")
        replies = {}
        for index in indices:
            spans = messages[index].get("error_spans")
            if index == indices[-1] and spans is None:
                spans = record.read_structured("error_spans")
            reply = locate_errors(
                record, "messages", turns[index], spans if options.data_version > 1 else None, options
            )
            replies[index], turns[index] = apply_label(record, reply) if index == indices[-1] else reply, reply.message
        history = tuple(turn._replace(content=turn.content.strip()) for turn in turns)
        if not self.require_replies and turns[-1].role != "assistant":
            yield Example("", "", "", history)
            return
        # With label=false, it is unknown which turn is at fault, so the earlier ones are context only.
        for index in indices[-1:] if not self.require_replies or read_label(record) is False else indices:
            negative, message = convert_to_negative(replies[index], None), messages[index]
            if self.require_replies and (message.get("masked") is True or message.get("weight") in (0, "0.0")):
                self.notes.append(Note(record.location, "skipped: assistant turns that are masked"))
            elif self.require_replies and not (negative.text and index):
                self.notes.append(
                    Note(record.location, "skipped: assistant turns that are empty or open their dialogue")
                )
            elif negative.spans:
                yield Example("", "", "", history[:index], rejected=(negative,))
            else:
                yield Example("", "", negative.text, history[:index], response_message=negative.message)


@functools.lru_cache(1024)
def _find_intended_field(name: str) -> str | None:
    """Return the optional field that `name` misspells, which would otherwise be ignored silently."""
    return next(
        (
            field
            for field in _OPTIONAL_FIELDS
            if DamerauLevenshtein.distance(name, field) <= 1 + (name[:3] == field[:3])
        ),
        None,
    )
