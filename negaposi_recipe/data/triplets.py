"""Examples as token-aligned triplets: y+, y-, and the decoy, which has the same tokens as y-."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from negaposi_recipe.data.alignment import tokenize_example
from negaposi_recipe.data.corruptions import Corruption, build_corruption
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.preparation import prepare_corpus
from negaposi_recipe.data.sources import load_corpus
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.nlp.resources import SPACY_MODEL
from negaposi_recipe.types import (
    Corpus,
    Example,
    Negative,
    Note,
    Triplet,
    get_hashed_fields,
    sample_examples,
)
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import compute_digest

PAPER_HISTORY_TURNS = 3
NO_NEGATIVE_NOTE = "replies with no negative, which train Eq. 1 alone"


def has_valid_spans(negative: Any) -> bool:
    try:
        return isinstance(negative.text, str) and all(
            0 <= a <= b <= len(negative.text) for a, b in negative.spans or ()
        )
    except AttributeError, TypeError, ValueError:
        return False


@dataclass(frozen=True)
class TripletDataset(Sequence[Triplet]):
    """One split's triplets, built on demand. Indexing gives those of epoch 0."""

    tokenizer: ChatTokenizer
    corpus: Corpus
    examples: list[Example]
    corruption: Corruption | None = None
    negative_count: int = 1  # corruptions per example
    seed: int = 0
    positives_only: bool = False

    def get_validation_dataset(self, limit: int | None = None) -> TripletDataset:
        examples = sample_examples(self.corpus.splits.get("valid", []), limit)
        return dataclasses.replace(self, examples=examples, positives_only=False)

    def compute_fingerprint(self) -> str:
        """Hash the examples, and a sample of triplets, which covers the tokenizer and the corruption."""
        triplets = [(t.prompt.tokens, t.positive, get_hashed_fields(t.negatives)) for t in self[:: len(self) // 32 + 1]]
        # Ids are excluded: they are line numbers, which change when held-out records are added.
        return compute_digest([[get_hashed_fields(example)[2:] for example in self.examples], triplets])

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        indices = range(len(self))[index]
        return [self.get_triplet(i) for i in indices] if isinstance(index, slice) else self.get_triplet(indices)

    def get_triplet(self, index: int, epoch: int = 0, mined_negatives: Sequence[Negative] = ()) -> Triplet:
        """Build a triplet. The result depends only on the arguments and the dataset's fields."""
        example = self.examples[index]
        own_negatives = () if self.positives_only else example.rejected or self._corrupt_example(index, epoch)
        triplet = tokenize_example(self.tokenizer, example, [*own_negatives, *mined_negatives])
        return (
            triplet
            if triplet.negatives or self.positives_only
            else triplet._replace(notes=(*triplet.notes, NO_NEGATIVE_NOTE))
        )

    def without_negatives(self) -> TripletDataset:
        """Return the dataset for a loss that uses good replies only."""
        examples = [example for example in self.examples if example.response]
        if not examples:
            raise UserError("No training record has a good reply, and this loss uses no bad ones. Set loss.nega > 0.")
        notes = [
            Note(f"train, id {e.id}", "skipped: bad replies, which this loss does not use")
            for e in self.examples
            if not e.response
        ]
        corpus = dataclasses.replace(self.corpus, notes=self.corpus.notes + notes)
        return dataclasses.replace(self, corpus=corpus, examples=examples, positives_only=True)

    def _corrupt_example(self, index: int, epoch: int) -> list[Negative]:
        if self.corruption is None or self.examples[index].response_message:  # corruptions edit plain text
            return []
        example, rng = self.examples[index], Random(f"{self.seed} {epoch} {index}")
        results = [self.corruption(example, rng) for _ in range(self.negative_count)]
        negatives = [Negative(item) if isinstance(item, str) else item for item in results if item is not None]
        for item in negatives:
            if not has_valid_spans(item):
                raise UserError(
                    "dataset.corruption must return None, a string, or a Negative whose spans lie in its text; "
                    f"for example {example.id} it returned {item!r}."
                )
        return [Negative(item.text, item.spans) for item in negatives]


def triplet_dataset(
    tokenizer: ChatTokenizer,
    source: str = "opendialkg",
    corruption: Any = "sentence",
    negatives: int = 1,
    history_turns: int | str | None = "auto",
    column_map: Mapping[str, str | None] | None = None,
    subset: str | None = None,
    splits: Mapping[str, str] | None = None,
    split_seed: int | None = None,
    seed: int = 0,
    spacy_model: str = SPACY_MODEL,
    span_label_field: str | None = None,
    span_weights: Mapping[str, float] | None = None,
    prompt_format: str = "auto",
    rejected_format: str = "auto",
    marks: bool | str = "auto",
    encoding: str = "utf-8",
    on_invalid: str = "error",
    truncate_knowledge: bool = False,
) -> TripletDataset:
    """The default `dataset` component: the training triplets of `source`.

    The arguments are the config's `dataset.*` keys, `seed` and `spacy_model`. The result's `tokenizer` is a copy of
    `tokenizer` with the data's prompt format.
    """
    corrupt = build_corruption(corruption, spacy_model)
    options = ReadOptions(
        column_map,
        subset,
        splits,
        span_label_field,
        span_weights,
        prompt_format,
        rejected_format,
        marks,
        encoding,
        on_invalid,
        tokenizer.data_version,
    )
    corpus = load_corpus(source, seed if split_seed is None else split_seed, options)
    if isinstance(history_turns, str):
        history_turns = PAPER_HISTORY_TURNS if corpus.opendialkg_format else None
    tokenizer = tokenizer.with_format_of(corpus.splits["train"], history_turns)
    corpus = prepare_corpus(corpus, tokenizer, truncate_knowledge, prompt_format)
    train, valid = ([e for e in corpus.splits.get(name, []) if e.response] for name in ("train", "valid"))
    if not corpus.splits["train"]:
        raise UserError(
            f"No example in {source} fits in max_seq_len={tokenizer.max_seq_len} tokens. "
            "Raise it, or set dataset.truncate_knowledge=true."
        )
    if corrupt and hasattr(corrupt, "prepare") and not all(example.rejected for example in (*train, *valid)):
        corrupt.prepare(train, valid)
    return TripletDataset(tokenizer, corpus, corpus.splits["train"], corrupt, negatives, seed)
