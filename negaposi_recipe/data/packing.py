"""The collator: triplets to packed batches."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from negaposi_recipe.batch import GroupTargets, PackedBatch, Targets, TokenTargets
from negaposi_recipe.data.prefix_tree import DEFAULT_FORMAT, BatchFormat, PrefixTree
from negaposi_recipe.types import GroupSelector, TokenGroup, Triplet


class ScoredSequence(NamedTuple):
    """A prompt and one reply, with the reply's role in the loss."""

    inputs: list[int]  # the prompt, and the reply without its last token, which is only predicted
    reply: list[int]
    errors: list[bool] | None  # None for y+
    weight: float
    token_weights: list[float] | None = None  # multiply `weight`
    groups: Sequence[TokenGroup] = ()
    positive: Sequence[int] = ()  # the y+ that `groups` index


def list_sequences(triplets: Iterable[Triplet], select_groups: GroupSelector | None = None) -> list[ScoredSequence]:
    sequences = []
    for prompt, positive, negatives, _ in triplets:
        if positive:
            sequences.append(ScoredSequence(prompt.tokens + positive[:-1], positive, None, 1.0))
        for negative in negatives:
            tokens, errors, _, weights = negative
            groups = select_groups(positive, negative) if select_groups else ()
            sequences.append(
                ScoredSequence(
                    prompt.tokens + tokens[:-1], tokens, errors, 1 / len(negatives), weights, groups, positive
                )
            )
    return sequences


def pack(triplets: Sequence[Triplet], batch_format: BatchFormat = DEFAULT_FORMAT) -> PackedBatch:
    """Pack `triplets` into one prefix tree, as CPU tensors."""
    return pack_sequences(list_sequences(triplets), batch_format)


def pack_sequences(sequences: Sequence[ScoredSequence], batch_format: BatchFormat = DEFAULT_FORMAT) -> PackedBatch:
    # A group needs its y+ in the same tree, even if the likelihood term of that y+ is in another microbatch.
    partners = {
        index: _build_partner(item) for index, item in enumerate(sequences) if any(g.positive for g in item.groups)
    }
    everything = [*sequences, *partners.values()]
    tree = PrefixTree([item.inputs for item in everything])
    nodes = np.concatenate([path[-len(item.reply) :] for path, item in zip(tree.paths, everything, strict=True)])
    rows, row_indices = np.unique(nodes, return_inverse=True)
    tokens = np.concatenate([item.reply for item in everything])

    def select_targets(indices: np.ndarray, weights: np.ndarray) -> TokenTargets:
        return TokenTargets(*map(torch.from_numpy, (row_indices[indices], tokens[indices], weights.astype(np.float32))))

    weights = np.concatenate(
        [np.multiply(item.token_weights or [1.0] * len(item.reply), item.weight) for item in sequences]
    )
    # The index of each token's field in `Targets`.
    terms = np.concatenate(
        [[0] * len(item.reply) if item.errors is None else np.add(item.errors, 1) for item in sequences]
    )
    targets = Targets(
        *(select_targets(np.flatnonzero(terms == term), weights[terms == term]) for term in range(len(Targets._fields)))
    )

    starts = list(accumulate((len(item.reply) for item in everything), initial=0))
    partner_starts, entries, group_weights = (
        dict(zip(partners, starts[len(sequences) :], strict=False)),
        [],
        list[float](),
    )
    for index, item in enumerate(sequences):
        for group in item.groups:
            entries += [(partner_starts[index] + position, 1, len(group_weights)) for position in group.positive]
            entries += [(starts[index] + position, -1, len(group_weights)) for position in group.negative]
            group_weights.append(group.weight * item.weight)
    groups = None
    if entries:
        indices, signs, group_indices = np.array(entries).T.copy()
        groups = GroupTargets(
            select_targets(indices, signs), torch.from_numpy(group_indices), torch.tensor(group_weights)
        )
    return PackedBatch(tree.to_tensors(batch_format), torch.from_numpy(rows), targets, groups)


def _build_partner(negative: ScoredSequence) -> ScoredSequence:
    prompt = negative.inputs[: len(negative.inputs) - len(negative.reply) + 1]
    return ScoredSequence([*prompt, *negative.positive[:-1]], list(negative.positive), None, 0.0)
