"""The examples of each step. They depend only on the seed and the step, so resuming needs no sampler state."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.types import Example


def group_by_prefix(examples: Sequence[Example]) -> list[list[int]]:
    """Group the indices of examples of one dialogue that start with the same turn, or have the same string prompt."""
    groups = defaultdict(list)
    for index, example in enumerate(examples):
        first_turn = next((turn for turn in example.history if not turn.is_instruction), None)
        groups[example.dialogue_id, first_turn.content if first_turn else example.prompt].append(index)
    return list(groups.values())


class DistributedBatchSampler:
    """Shuffles groups of examples each epoch, and cuts them into steps. Steps count from 0.

    Each cut moves to the nearest group boundary, so a step has `total_batch` examples on average.

    Args:
        groups: A partition of the example indices. Groups larger than `total_batch` are split.
        seed: Seeds the order, together with the epoch.
        total_batch: The examples per step, over all ranks.
        context: Selects this rank's share.
    """

    def __init__(
        self, groups: Iterable[Sequence[int]], seed: int, total_batch: int, context: DistributedContext
    ) -> None:
        self.seed, self.total_batch, self.context = seed, total_batch, context
        self.groups = [
            part for group in groups for part in (group[i : i + total_batch] for i in range(0, len(group), total_batch))
        ]
        self.steps_per_epoch = -(-sum(map(len, self.groups)) // total_batch)
        self._get_epoch = functools.lru_cache(2)(self._shuffle_epoch)

    def _shuffle_epoch(self, epoch: int) -> tuple[list[int], list[int]]:
        """Return the epoch's example order, and the offset of each step in it."""
        groups = [
            self.groups[index] for index in np.random.default_rng([self.seed, epoch]).permutation(len(self.groups))
        ]
        boundaries = np.cumsum([0, *map(len, groups)])
        ideal = np.arange(1, self.steps_per_epoch) * self.total_batch
        after = boundaries.searchsorted(ideal)
        lower, upper = boundaries[after - 1], boundaries[after]
        offsets = np.where(upper - ideal <= ideal - lower, upper, lower)
        offsets = np.where(offsets == boundaries[-1], ideal, offsets)  # the last step must not be empty
        return list(chain.from_iterable(groups)), [0, *offsets.tolist(), int(boundaries[-1])]

    def get_indices(self, step: int, step_count: int = 1) -> list[int]:
        """Return all ranks' examples for `step_count` steps from `step`, up to the end of its epoch."""
        epoch, index = divmod(step, self.steps_per_epoch)
        order, offsets = self._get_epoch(epoch)
        return order[offsets[index] : offsets[min(index + step_count, self.steps_per_epoch)]]

    def get_local_indices(self, step: int, step_count: int = 1) -> list[int]:
        """Return this rank's contiguous share of `get_indices`."""
        indices, rank, world_size = self.get_indices(step, step_count), self.context.rank, self.context.world_size
        return indices[len(indices) * rank // world_size : len(indices) * (rank + 1) // world_size]
