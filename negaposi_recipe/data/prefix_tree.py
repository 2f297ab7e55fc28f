"""Token sequences as one prefix tree, in which every shared token is computed once.

    prompt -- shared prefix --+-- rest of y+
                              +-- rest of y-

The nodes form one flat row in depth-first order. A node attends to itself and its ancestors, and its position is
its depth, so its output equals that of the same token in a separate sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from rapidfuzz.distance import Prefix

from negaposi_recipe.batch import AttentionLayout, PackedTree
from negaposi_recipe.data.attention_buckets import build_attention_buckets
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.ops.attention import supports_flash_attention


@dataclass(frozen=True)
class BatchFormat:
    """The properties of the device and attention kernel that determine a batch's tensors."""

    device_type: str = "cpu"
    dtype: torch.dtype = torch.float32  # of the attention inputs
    flash_attention: bool = False  # if False, the batch includes attention buckets
    shares_prefixes: bool = True  # if False, the model runs each segment as a padded row and needs no buckets


DEFAULT_FORMAT = BatchFormat()


def get_batch_format(model: Backbone, dtype: torch.dtype) -> BatchFormat:
    """Return the fastest format for `model` with attention inputs of `dtype`."""
    flash_attention = bool(model.kv_shape and supports_flash_attention(model.device, dtype, model.kv_shape[2]))
    return BatchFormat(model.device.type, dtype, flash_attention, model.shares_prefixes)


class PrefixTree:
    """The prefix tree of non-empty token `sequences`.

    Attributes:
        tokens: The token of each node.
        paths: The node indices of each input sequence.
        segments: The node indices of each root-to-leaf path, in depth-first order.
    """

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        path = np.empty(0, np.int64)
        self.tokens: list[int] = []
        self.paths = [path] * len(sequences)
        self.segments: list[np.ndarray] = []
        previous: list[int] = []
        # In lexicographic order, a sequence shares its longest prefix with its predecessor.
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence, node_count = sequences[index], len(self.tokens)
            shared = Prefix.similarity(previous, sequence)
            self.tokens += sequence[shared:]
            path = self.paths[index] = np.concatenate([path[:shared], np.arange(node_count, len(self.tokens))])
            if previous and shared == len(previous):  # the predecessor is not a leaf
                self.segments.pop()
            self.segments.append(path)
            previous = sequence

    def to_tensors(self, batch_format: BatchFormat = DEFAULT_FORMAT) -> PackedTree:
        key_counts = [len(segment) for segment in self.segments]
        key_indices, positions = np.concatenate(self.segments), np.empty(len(self.tokens), np.int64)
        positions[key_indices] = np.concatenate([np.arange(count) for count in key_counts])
        layout = AttentionLayout(
            torch.from_numpy(key_indices),
            torch.tensor([0, *(segment[-1] + 1 for segment in self.segments)], dtype=torch.int32),
            torch.tensor([0, *accumulate(key_counts)], dtype=torch.int32),
            max(key_counts),
            None
            if batch_format.flash_attention or not batch_format.shares_prefixes
            else build_attention_buckets(self.segments, batch_format.device_type, batch_format.dtype),
        )
        return PackedTree(torch.from_numpy(np.array(self.tokens)), torch.from_numpy(positions), layout)
