"""The batch format: nested tuples of tensors, built by `data/packing.py`."""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionBuckets(NamedTuple):
    """The segments, grouped into blocks and padded to rectangles, for kernels that need a mask."""

    query_indices: Tensor  # the node in each query slot, concatenated over buckets
    key_indices: Tensor  # the node in each key slot
    biases: tuple[Tensor, ...]  # per bucket, [blocks, 1, queries, keys]: 0 where attention is allowed, else -inf
    output_indices: Tensor  # [nodes] the query slot of each node


class AttentionLayout(NamedTuple):
    """One segment per root-to-leaf path of a prefix tree.

    A segment's queries are the contiguous nodes that its path adds, and its keys are the whole path. Its mask is
    causal, aligned at the bottom right.
    """

    key_indices: Tensor  # [keys] the node in each key slot
    query_offsets: Tensor  # [segments + 1] int32
    key_offsets: Tensor  # [segments + 1] int32
    max_key_count: int  # an upper bound on the keys of one segment
    buckets: AttentionBuckets | None  # None selects variable-length FlashAttention


class PackedTree(NamedTuple):
    tokens: Tensor  # [nodes]
    positions: Tensor  # [nodes] the depth of each node
    layout: AttentionLayout

    def mask(self) -> Tensor:
        """Return the dense `[nodes, nodes]` attention mask, True where attention is allowed."""
        mask = torch.zeros(len(self.tokens), len(self.tokens), dtype=torch.bool, device=self.tokens.device)
        queries, keys = self.layout.query_offsets.tolist(), self.layout.key_offsets.tolist()
        for index in range(len(queries) - 1):
            mask[queries[index] : queries[index + 1], self.layout.key_indices[keys[index] : keys[index + 1]]] = True
        return mask.tril()

    def bias(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `mask` in additive form, which transformers' `eager` and `sdpa` attention both accept."""
        return torch.zeros((), dtype=dtype, device=self.tokens.device).where(self.mask(), torch.finfo(dtype).min)


class TokenTargets(NamedTuple):
    """The n target tokens of one loss term."""

    row: Tensor  # [n] the row of the logits that predicts each token
    token: Tensor  # [n]
    weight: Tensor  # [n] 1 in y+; in y-, the span's weight / the example's negative count


class Targets(NamedTuple):
    posi: TokenTargets  # the tokens of y+
    kept: TokenTargets  # the tokens of y- that are not errors
    error: TokenTargets  # E


class GroupTargets(NamedTuple):
    """The `TokenGroup`s of a batch."""

    tokens: TokenTargets  # the weight is 1 in y+ and -1 in y-
    group: Tensor  # [n] the group of each token
    weight: Tensor  # [groups]


class PackedBatch(NamedTuple):
    tree: PackedTree
    rows: Tensor  # [rows] the nodes that predict a token; logits are computed for these only
    targets: Targets
    groups: GroupTargets | None = None
