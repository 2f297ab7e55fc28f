"""The paper's three corruptions, which turn a good reply into a bad one.

A corruption takes an example and a seeded `random.Random`, and returns a `Negative`, or None if there is nothing to
replace. If it has a method `prepare(train, others)`, that is called first.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from negaposi_recipe.config.fields import parse_section
from negaposi_recipe.config.instantiation import import_callable, instantiate_component
from negaposi_recipe.config.schema import ComponentConfig
from negaposi_recipe.nlp.analysis import TypedSpan, analyze_texts
from negaposi_recipe.nlp.gazetteer import Gazetteer
from negaposi_recipe.nlp.segmentation import contains_phrase, split_sentences, split_words
from negaposi_recipe.types import Example, Negative, Span
from negaposi_recipe.utils.errors import UserError, suggest_nearest

Corruption = Callable[[Example, Random], Negative | None]
MAX_ATTEMPTS = 20
_SENTENCE_TERMINATORS = ".!?…。！？"
_FORMULAIC_WORDS = ("thank", "thanks", "welcome", "sure", "sorry")  # these have no plausible substitute
_COMMON_FIRST_WORDS = frozenset(
    "a an the it he she they we you this that there what who how do did is are was would can have yes no "  # noqa: SIM905
    "sure thanks thank well oh my his her some any if not".split()
)


def replace(text: str, swaps: Iterable[tuple[int, int, str]]) -> Negative:
    """Apply each `(start, end, new_text)` in `swaps` to `text`, and mark the new texts as errors."""
    result, spans, offset = "", [], 0
    for start, end, new in sorted(swaps):
        result += text[offset:start]
        spans.append((len(result), len(result) + len(new)))
        result += new
        offset = end
    return Negative(result + text[offset:], tuple(spans))


def _phrases_overlap(old: str, new: str) -> bool:
    """Return whether one phrase contains the other: "Lee" for "Ann Lee" is not an error."""
    return contains_phrase(old, new) or contains_phrase(new, old)


def _split_clauses(text: str) -> Iterator[Span]:
    """Yield sentence spans, split at commas that have at least three words on each side."""
    for start, end in split_sentences(text):
        for comma in re.compile(r",\s+|[、，]").finditer(text, start, end):
            following = re.split("[,、，]", text[comma.end() : min(end, comma.end() + 200)])[0]
            if len(split_words(text[start : comma.start()])) >= 3 and len(split_words(following)) >= 3:
                yield start, comma.start()
                start = comma.end()
        yield start, end


class SentenceSwap:
    """Replaces one sentence or clause with a sentence from another dialogue."""

    def prepare(self, train: Sequence[Example], others: Sequence[Example]) -> None:
        self.donors = train

    def __call__(self, example: Example, rng: Random) -> Negative | None:
        text = example.response
        if not (clauses := list(_split_clauses(text))):
            return None
        start, end = rng.choice(clauses)
        for _ in range(MAX_ATTEMPTS):
            donor = rng.choice(self.donors)
            if donor.dialogue_id == example.dialogue_id or not (choices := split_sentences(donor.response)):
                continue
            new = donor.response[slice(*rng.choice(choices))]
            if _phrases_overlap(text, new) or _phrases_overlap(text[start:end], new):
                continue
            if text[end:].startswith((",", "、", "，")):
                new = new.rstrip(_SENTENCE_TERMINATORS)
            elif text[end:].strip() and new[-1].isalnum():
                new += "."
            if text[:start].rstrip().endswith(",") and split_words(new)[0] in _COMMON_FIRST_WORDS:
                new = new[0].lower() + new[1:]
            return replace(text, [(start, end, new)])
        return None


class _TypedSpanSwap:
    """Replaces spans of a reply with spans of the same kind from other training replies."""

    task: str

    def __init__(self, spacy_model: str) -> None:
        self.spacy_model = spacy_model

    def prepare(self, train: Sequence[Example], others: Sequence[Example]) -> None:
        self.spans_by_text = analyze_texts(
            [example.response for example in (*train, *others)], self.task, self.spacy_model
        )
        self.pools: dict[str, list[str]] = defaultdict(list)
        for example in train:
            for kind, text in self.iterate_candidates(example):
                self.pools[kind].append(text)

    def iterate_candidates(self, example: Example) -> Iterator[tuple[str, str]]:
        raise NotImplementedError

    def sample_replacement(self, kind: str, old: str, excluded_text: str, rng: Random) -> str | None:
        for _ in range(MAX_ATTEMPTS if self.pools.get(kind) else 0):
            new = rng.choice(self.pools[kind])
            if split_words(new) and not _phrases_overlap(old, new) and not contains_phrase(excluded_text, new):
                return new
        return None


class EntitySwap(_TypedSpanSwap):
    """Replaces every entity with one of the same kind that is not in the context."""

    task = "entities"

    def prepare(self, train: Sequence[Example], others: Sequence[Example]) -> None:
        self.gazetteer = Gazetteer(triple for example in train for triple in example.triples)
        super().prepare(train, others)

    def find_entities(self, example: Example) -> list[TypedSpan]:
        return self.gazetteer.find_entities(example.response, example.triples, self.spans_by_text[example.response])

    def iterate_candidates(self, example: Example) -> Iterator[tuple[str, str]]:
        return ((kind, example.response[start:end]) for start, end, kind in self.find_entities(example))

    def __call__(self, example: Example, rng: Random) -> Negative | None:
        text, swaps = example.response, []
        replacements: dict[str, str | None] = {}  # repeated mentions get the same replacement
        for start, end, kind in self.find_entities(example):
            old = text[start:end].lower()
            if old not in replacements:
                replacements[old] = self.sample_replacement(kind, old, f"{example.context}\n{text}", rng)
            if new := replacements[old]:
                swaps.append((start, end, new))
        return replace(text, swaps) if swaps else None


class SpanSwap(_TypedSpanSwap):
    """Replaces one noun phrase, verb, adjective or adverb with one of the same grammatical kind."""

    task = "phrases"

    def iterate_candidates(self, example: Example) -> Iterator[tuple[str, str]]:
        text = example.response
        for start, end, kind in self.spans_by_text[text]:
            # Skip sentence-initial phrases, whose capitalization would be wrong elsewhere.
            if text[start].islower() or (start > 1 and text[start - 2] not in _SENTENCE_TERMINATORS + " "):
                yield kind, text[start:end]

    def __call__(self, example: Example, rng: Random) -> Negative | None:
        text = example.response
        for start, end, kind in rng.sample(self.spans_by_text[text], len(self.spans_by_text[text])):
            if (
                "-" in text[max(start - 1, 0) : start] + text[end : end + 1]
                or text[start:end].lower() in _FORMULAIC_WORDS
            ):
                continue
            # Compare by the head word: "that film" for "this film" is not an error.
            if new := self.sample_replacement(kind, text[start:end].split()[-1], text, rng):
                starts_sentence = any(start == first for first, _ in split_sentences(text)) and text[start].isupper()
                return replace(text, [(start, end, new[0].upper() + new[1:] if starts_sentence else new)])
        return None


def build_corruption(setting: Any, spacy_model: str) -> Corruption | None:
    """Build `dataset.corruption` from a built-in name, a dotted path, a `_component_` mapping or a callable."""
    built_in: dict[str, Any] = {
        "sentence": SentenceSwap(),
        "entity": EntitySwap(spacy_model),
        "span": SpanSwap(spacy_model),
    }
    if isinstance(setting, Mapping):
        return instantiate_component(
            parse_section(ComponentConfig, setting, "dataset.corruption."), "dataset.corruption"
        )
    if setting is None or callable(setting):
        return setting
    if "." in str(setting):
        return import_callable(str(setting), "dataset.corruption")
    if str(setting) not in built_in:
        raise UserError(f"Unknown dataset.corruption {setting}. {suggest_nearest(str(setting), built_in)}")
    return built_in[setting]
