"""One rank's inputs for one optimizer step, and the metrics computed from its loss terms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from negaposi_recipe.data.flat_batch import FlatBatch, flatten_batch
from negaposi_recipe.data.microbatches import split_microbatches
from negaposi_recipe.data.packing import ScoredSequence, list_sequences, pack_sequences
from negaposi_recipe.data.padding import pad_batch
from negaposi_recipe.data.prefix_tree import BatchFormat
from negaposi_recipe.objectives import TERM_NAMES
from negaposi_recipe.ops.terms import EXTRA_TERM_NAMES
from negaposi_recipe.types import GroupSelector, Triplet

Metrics = dict[str, float | None]


class StepCounts(NamedTuple):
    """The size of a step, and the denominators of the sums in `Terms`."""

    reply_tokens: float  # of each example's good reply or, if it has none, of its mean bad reply
    error_tokens: float  # the total weight of E
    examples_with_positives: int
    examples_with_negatives: int
    pairs: int  # examples with both
    nodes: int  # computed, without padding


class StepBatch(NamedTuple):
    microbatches: list[FlatBatch]
    counts: StepCounts
    note_counts: Counter[str]


@dataclass(frozen=True)
class StepCollator:
    batch_format: BatchFormat
    max_tokens: int  # per microbatch
    accumulation_steps: int = 1  # the minimum number of microbatches
    padded: bool = False
    select_groups: GroupSelector | None = None

    def __call__(self, triplets: Sequence[Triplet]) -> StepBatch:
        size = -(-len(triplets) // self.accumulation_steps) or 1
        batches = [
            pack_sequences(group, self.batch_format)
            for start in range(0, len(triplets), size)
            for group in split_microbatches(
                list_sequences(triplets[start : start + size], self.select_groups),
                self.max_tokens,
                self.batch_format.shares_prefixes,
            )
        ]
        counts = StepCounts(
            sum(len(t.positive) or sum(len(n.tokens) / len(t.negatives) for n in t.negatives) for t in triplets),
            sum(batch.targets.error.weight.sum().item() for batch in batches),
            sum(bool(triplet.positive) for triplet in triplets),
            sum(bool(triplet.negatives) for triplet in triplets),
            sum(bool(triplet.positive and triplet.negatives) for triplet in triplets),
            sum(
                len(batch.tree.tokens if self.batch_format.shares_prefixes else batch.tree.layout.key_indices)
                for batch in batches
            ),
        )
        notes = Counter(note for triplet in triplets for note in set(triplet.notes))
        return StepBatch(
            [flatten_batch(pad_batch(batch) if self.padded else batch) for batch in batches], counts, notes
        )

    def build_filler(self) -> FlatBatch:
        """Return a microbatch of weight 0, for a rank that has fewer microbatches than the others."""
        return flatten_batch(pack_sequences([ScoredSequence([0], [0], None, 0.0)], self.batch_format))


def summarize_terms(sums: Sequence[float], counts: StepCounts, validation: bool = False) -> Metrics:
    """Return the keys of `log.jsonl` from the values of `Terms`, summed over all ranks."""
    terms, tokens, errors = dict(zip(TERM_NAMES, sums, strict=True)), counts.reply_tokens or 1, counts.error_tokens
    metrics: Metrics = {
        "loss": terms["loss"] / tokens,
        **{f"loss_{name}": terms[name] / tokens for name in ("posi", "nega", "error")},
        **{f"loss_{name}": terms[name] / tokens for name in EXTRA_TERM_NAMES if terms[name]},
        "error_p": terms["error_p"] / errors if errors else None,
        "error_logp": -terms["error"] / errors if errors else None,
    }
    if validation:
        pair_count = counts.examples_with_negatives
        metrics["chosen_logp"] = (
            -terms["posi"] / counts.examples_with_positives if counts.examples_with_positives else None
        )
        metrics["rejected_logp"] = -(terms["error"] + terms["kept"]) / pair_count if pair_count else None
    return metrics
