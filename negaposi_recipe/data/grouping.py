"""Groups the examples that must stay in one split: those that share a dialogue, a prompt or a near-duplicate.

Examples are linked by keys: normalized turns, pairs of consecutive turns, and whole prompts. Rare keys are applied
first, and a key that would join many existing groups is a greeting or an instruction and is ignored.
"""

import functools
import hashlib
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from negaposi_recipe.types import Example

_WINDOW = 5  # the last turns of an example that give keys
_MAX_JOINED_GROUPS, _MAX_JOINED_EXAMPLES = 10, 50  # for a key that occurs in different contexts
_NON_WORD = re.compile(r"[\s.,!?;:'\"’“”…。、！？]+")


class _DisjointSets:
    def __init__(self, count: int) -> None:
        self.parents, self.sizes = list(range(count)), [1] * count

    def find_root(self, index: int) -> int:
        while (parent := self.parents[index]) != index:
            self.parents[index], index = self.parents[parent], parent
        return index

    def join_sets(self, indices: Iterable[int]) -> None:
        root, *others = sorted({*map(self.find_root, indices)}, key=lambda index: -self.sizes[index])
        for other in others:
            self.parents[other] = root
            self.sizes[root] += self.sizes[other]


class ExampleKeys(NamedTuple):
    """Hashes of text without case, spacing and punctuation. They do not depend on the process."""

    turns: tuple[int, ...]  # the last turns, then the reply
    prompt: int  # the context, with its knowledge

    @property
    def exchange(self) -> int:
        """The last turn and the reply."""
        return hash(self.turns[-2:])


def compute_keys(examples: Iterable[Example]) -> Iterator[ExampleKeys]:
    @functools.lru_cache(4096)
    def hash_text(text: str) -> int:
        normalized = _NON_WORD.sub("", unicodedata.normalize("NFKC", text).casefold()) or text
        return int.from_bytes(hashlib.blake2b(normalized.encode(), digest_size=7).digest())

    for example in examples:
        reply = example.response or (example.rejected[0].text if example.rejected else "")
        if example.prompt is None:
            turns = [turn.content for turn in example.history if not turn.is_instruction]
            context = [*(turn.content for turn in example.history[:1]), *turns[-_WINDOW:]]
        else:  # an implicit prompt ends inside the reply's line
            context = [example.prompt]
            turns = [line for line in example.prompt.split("\n") if line.strip()]
            if len(turns) > 1 and not example.prompt.endswith("\n"):
                reply = turns.pop() + reply
        yield ExampleKeys(
            tuple(map(hash_text, [*turns[1 - _WINDOW :], reply])),
            hash(tuple(map(hash_text, [*context, example.knowledge]))),
        )


def assign_dialogue_ids(examples: list[Example], record_numbers: Sequence[int]) -> list[Example]:
    """Infer dialogues. The examples of one record, and a record that continues the previous one, are one dialogue."""
    keys, sets = list(compute_keys(examples)), _DisjointSets(len(examples))
    for index in range(1, len(examples)):
        previous, current = keys[index - 1].turns, keys[index].turns
        is_continued = current[-2:-1] == previous[-1:] or current[-4:-2] == previous[-2:]
        if record_numbers[index] == record_numbers[index - 1] or (is_continued and not _is_opening(current, previous)):
            sets.join_sets([index - 1, index])
    _join_shared_turns(keys, sets)
    _join_duplicates(keys, sets)
    digests: Counter[int] = Counter()  # a sum does not depend on the order of the records
    for index, key in enumerate(keys):
        digests[sets.find_root(index)] += hash(key)
    return [
        e._replace(dialogue_id=f"{digests[sets.find_root(index)] % 2**64:016x}") for index, e in enumerate(examples)
    ]


def _is_opening(current: tuple[int, ...], previous: tuple[int, ...]) -> bool:
    """Return whether `previous` is a first exchange that `current` repeats, which could be any dialogue's greeting."""
    return len(previous) == 2 and len(current) > 2


def find_split_groups(examples: list[Example]) -> list[str]:
    """Return a group name per example: its dialogue id, merged with those of dialogues that it duplicates."""
    sets, first_indices = _DisjointSets(len(examples)), dict[str, int]()
    for index, example in enumerate(examples):
        sets.join_sets([first_indices.setdefault(example.dialogue_id, index), index])
    _join_duplicates(list(compute_keys(examples)), sets)
    names: dict[int, str] = {}
    for name, index in sorted(first_indices.items()):
        names.setdefault(sets.find_root(index), name)
    return [names[sets.find_root(index)] for index in range(len(examples))]


def find_train_overlap(train: Sequence[Example], splits: Mapping[str, Sequence[Example]]) -> dict[str, list[bool]]:
    """For each example of `splits`, return whether `train` has its prompt, or its last turn with its reply."""
    seen = {value for key in compute_keys(train) for value in (key.prompt, *map(hash, pairwise(key.turns)))}
    return {
        name: [key.prompt in seen or key.exchange in seen for key in compute_keys(examples)]
        for name, examples in splits.items()
    }


def _iterate_shared_keys(pairs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, list[int]]]:
    """Yield each key that several of the (key, example index) `pairs` have, with those indices, rarest first."""
    keys, indices = np.frombuffer(array("q", chain.from_iterable(pairs)), np.int64).reshape(-1, 2).T
    order = keys.argsort(kind="stable")
    unique, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    indices = indices[order]
    for position in counts.argsort(kind="stable")[np.count_nonzero(counts == 1) :].tolist():
        yield int(unique[position]), indices[starts[position] : starts[position] + counts[position]].tolist()


def _join_duplicates(keys: list[ExampleKeys], sets: _DisjointSets) -> None:
    for attribute, max_share in ("prompt", 1), ("exchange", 0.1):
        for _, indices in _iterate_shared_keys((getattr(key, attribute), index) for index, key in enumerate(keys)):
            roots = {*map(sets.find_root, indices)}
            size = sum(sets.sizes[root] for root in roots)
            is_whole_group = size == len(indices) and size <= max_share * len(keys)  # no longer dialogue is involved
            if is_whole_group or _is_small_join(len(roots), size, len(keys)):
                sets.join_sets(roots)


def _join_shared_turns(keys: list[ExampleKeys], sets: _DisjointSets) -> None:
    pairs = (
        (value, index) for index, key in enumerate(keys) for value in {*key.turns, *map(hash, pairwise(key.turns))}
    )
    for value, indices in _iterate_shared_keys(pairs):
        roots = {*map(sets.find_root, indices)}
        if 1 < len(roots) <= _MAX_JOINED_GROUPS:
            size = sum(sets.sizes[root] for root in roots)
            if _is_small_join(len(roots), size, len(keys)) or (
                len(roots) <= 4 and _has_one_context(value, [keys[i].turns for i in indices])
            ):
                sets.join_sets(roots)


def _is_small_join(group_count: int, size: int, example_count: int) -> bool:
    return group_count <= _MAX_JOINED_GROUPS and size <= min(_MAX_JOINED_EXAMPLES, example_count / 10)


def _has_one_context(turn: int, windows: list[tuple[int, ...]]) -> bool:
    """Return whether `turn` always has the same predecessor and successor, as a turn of a single dialogue does."""
    pairs = {pair for window in windows for pair in pairwise(window) if turn in pair}
    return bool(pairs) and sum(a == turn for a, _ in pairs) <= 1 and sum(b == turn for _, b in pairs) <= 1
