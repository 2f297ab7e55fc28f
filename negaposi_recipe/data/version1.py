"""The rules of `data_version=1` that depend on other records. Stored runs of format 1 need them to resume."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from negaposi_recipe.types import Example, Negative
from negaposi_recipe.utils.filesystem import compute_digest

VERSION1_FIELDS = (
    "history",
    "response",
    "messages",
    "prompt",
    "chosen",
    "id",
    "knowledge",
    "rejected",
    "error_spans",
    "dialogue_id",
)
_VERSION1_MARK = re.compile(r"\[\[([^\[\]]*)\]\]")
_MAX_OPENING_TURNS = 12  # turns, or lines of a string prompt
_MAX_CONTINUATIONS = 10  # a prefix with more continuations is a greeting or an instruction


def get_opening(example: Example, explicit_prompt: bool) -> tuple[str, ...]:
    if example.prompt is None:
        turns = list(islice((turn.content for turn in example.history if turn.role != "system"), _MAX_OPENING_TURNS))
    else:  # an implicit prompt's end depends on the bad reply, so include the good reply
        turns = [
            line
            for line in (example.prompt + ("" if explicit_prompt else example.response)).split("\n")
            if line.strip()
        ]
        turns = (
            turns
            if len(turns) <= _MAX_OPENING_TURNS
            else [*turns[: _MAX_OPENING_TURNS - 1], "\n".join(turns[_MAX_OPENING_TURNS - 1 :])]
        )
    return (*turns, example.knowledge) if example.knowledge else tuple(turns)


def _continues_example(example: Example, previous: Example) -> bool:
    """Return whether the history of `example` ends with the last exchange of `previous`, as in windowed histories."""
    turns = [turn.content for turn in example.history[-3:]]
    return bool(previous.history) and [previous.history[-1].content, previous.response] in (turns[-2:], turns[-3:-1])


def assign_ids_by_opening(examples: list[Example], openings: Sequence[tuple[str, ...]]) -> list[Example]:
    """Identify a dialogue by its opening turns, up to the first turn after any common greeting or instruction."""
    continuations: dict[int, set[int]] = defaultdict(set)
    for turns in openings:
        for depth, turn in enumerate(turns):
            if len(seen := continuations[hash(turns[:depth])]) <= _MAX_CONTINUATIONS:
                seen.add(hash(turn))
    dialogue_id = ""
    for index in reversed(range(len(examples))):  # a dialogue's last example has the longest history
        if index == len(examples) - 1 or not _continues_example(examples[index + 1], examples[index]):
            turns = openings[index]
            common_depths = [
                depth
                for depth in range(1, len(turns) + 1)
                if len(continuations.get(hash(turns[:depth]), ())) > _MAX_CONTINUATIONS
            ]
            dialogue_id = compute_digest([(*turns, examples[index].response)[: max(common_depths, default=0) + 1]])
        examples[index] = examples[index]._replace(dialogue_id=dialogue_id)
    return examples


def convert_majority_marks(examples: list[Example]) -> list[Example]:
    """Convert marks to spans if at least half of the bad replies have them."""

    def has_marks(example: Example, negative: Negative) -> bool:
        return negative.spans is None and bool(_VERSION1_MARK.search(negative.text)) and "[[" not in example.response

    def convert_marks(negative: Negative) -> Negative:
        matches = enumerate(_VERSION1_MARK.finditer(negative.text))
        return Negative(
            _VERSION1_MARK.sub(r"\1", negative.text), [(m.start() - 4 * i, m.end() - 4 * (i + 1)) for i, m in matches]
        )

    flags = [has_marks(example, negative) for example in examples for negative in example.rejected]
    if 2 * sum(flags) < len(flags):
        return examples
    return [
        e._replace(rejected=tuple(convert_marks(n) if has_marks(e, n) else n for n in e.rejected)) for e in examples
    ]
