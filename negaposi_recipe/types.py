"""Text-level data types, which are hashed into stored runs: see `get_hashed_fields`."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Span = tuple[int, int]  # code point offsets, end excluded
Triple = tuple[str, str, str]  # head, relation, tail


class Message(NamedTuple):
    role: str
    content: str
    extras: dict[str, Any] | None = None  # other keys for the chat template, such as `tool_calls`

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    def to_dict(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **(self.extras or {})}


class Negative(NamedTuple):
    """A bad reply. If `spans` is None, the errors are found by a word diff against the good reply."""

    text: str
    spans: Sequence[Span] | None = None
    message: Message | None = None  # a reply with reasoning or tool calls, of which `text` is the flat form
    weights: Sequence[float] | None = None  # of each span; None is 1 for all
    labels: Sequence[str] | None = None  # the type of each span


class Example(NamedTuple):
    """A context (a chat `history` or a raw `prompt`) and its replies. `response` is empty if none is good."""

    id: str
    dialogue_id: str
    response: str
    history: tuple[Message, ...] = ()
    prompt: str | None = None
    knowledge: str = ""
    triples: tuple[Triple, ...] = ()
    rejected: tuple[Negative, ...] = ()
    response_message: Message | None = None  # like `Negative.message`
    template_arguments: dict[str, Any] | None = None  # `tools`, and the record's `chat_template_kwargs`

    @property
    def context(self) -> str:
        return "\n".join([self.prompt or "", *(turn.content for turn in self.history), self.knowledge])


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    messages: Sequence[Message]  # the rendered messages; empty for a string prompt
    truncated: bool = False


class TokenizedNegative(NamedTuple):
    """One y-. The decoy has the same tokens."""

    tokens: list[int]
    errors: list[bool]  # True for tokens in E
    negative: Negative = Negative("", ())
    weights: list[float] | None = None  # of each token; None is 1 for all


class Triplet(NamedTuple):
    """A tokenized example: the prompt, y+ (empty if there is no good reply) and any number of y-."""

    prompt: Prompt
    positive: list[int]
    negatives: list[TokenizedNegative]
    notes: tuple[str, ...] = ()  # reasons for truncated or dropped parts


class TokenGroup(NamedTuple):
    """Tokens of a pair that share one loss term, a function of the sum of log p in y+ minus the sum in y-."""

    positive: Sequence[int]  # indices into y+
    negative: Sequence[int]  # indices into y-
    weight: float = 1.0


GroupSelector = Callable[[list[int], TokenizedNegative], list[TokenGroup]]  # takes y+, which may be empty, and y-


class Note(NamedTuple):
    """Why a record or an example was skipped or changed."""

    location: str
    reason: str


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Example]]
    skipped: Counter[str] = field(default_factory=Counter)  # counts by reason, of what `notes` does not list
    notes: list[Note] = field(default_factory=list)
    source_digest: str | None = None  # a hash of the source files
    opendialkg_format: str | None = None  # "earl" or "official"
    split_digest: str | None = None  # hash of the held-out dialogue ids, if a single source was split

    def get_evaluation_splits(self, kind: str) -> dict[str, list[Example]]:
        """Return the non-empty splits whose name starts with `kind` ("test" or "valid"), or else "valid"."""
        matching = {name: split for name, split in self.splits.items() if name.startswith(kind) and split}
        return matching or {name: split for name, split in self.splits.items() if name == "valid" and split}


# The fields that each type had in run format 1. Fields may only be appended, with a default.
_ORIGINAL_FIELD_COUNTS = {Message: 2, Negative: 2, TokenizedNegative: 3, Example: 8}


def get_hashed_fields(value: Any) -> Any:
    """Convert nested tuples to lists, without appended fields that are None, so that old hashes stay valid."""
    if not value or not isinstance(value, (tuple, list)):
        return value
    if type(value[0]) is Message:  # most of a corpus, so it avoids the recursion
        return [message if message.extras is not None else message[:2] for message in value]
    count, minimum = len(value), _ORIGINAL_FIELD_COUNTS.get(type(value))
    while minimum and count > minimum and value[count - 1] is None:
        count -= 1
    return [get_hashed_fields(item) if isinstance(item, (tuple, list)) else item for item in value[:count]]


def build_history(turns: Sequence[str]) -> tuple[Message, ...]:
    """Assign alternating roles to `turns`, so that the last turn is the user's."""
    roles = ("assistant", "user")
    return tuple(Message(roles[(len(turns) - i) % 2], turn) for i, turn in enumerate(turns))


def normalize_triple(head: str, relation: str, tail: str) -> Triple:
    """Remove OpenDialKG's relation markers. A leading ~ swaps head and tail."""
    relation = relation.removesuffix("/rel")
    return (tail, relation[1:], head) if relation.startswith("~") else (head, relation, tail)


def verbalize_triples(triples: Iterable[Triple]) -> str:
    return "; ".join(f"{head} {relation.replace('_', ' ')} {tail}".strip() for head, relation, tail in triples)


def sample_examples(examples: list[Example], limit: int | None) -> list[Example]:
    """Return at most `limit` examples, in order. The sample is independent of `seed`, so runs are comparable."""
    if limit is None or limit >= len(examples):
        return examples
    return [examples[i] for i in sorted(random.Random(0).sample(range(len(examples)), limit))]
