"""Pads a batch to one of a few shapes, so that a CUDA graph captured for a shape can be replayed on other batches."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from negaposi_recipe.batch import AttentionLayout, PackedBatch, PackedTree, Targets, TokenTargets
from negaposi_recipe.utils.rounding import round_to_bucket, round_up

# FlashAttention leaves the gradient of a slot outside all segments uninitialized, so these cover the padding.
_PADDING_SEGMENT_COUNT = 8


def pad_batch(batch: PackedBatch) -> PackedBatch:
    """Return a batch with the same loss and gradients. `batch` must have no attention buckets."""
    (tokens, positions, layout), rows, targets, groups = batch
    node_count = round_to_bucket(len(tokens) + _PADDING_SEGMENT_COUNT, minimum_step=128, steps_per_doubling=8)
    row_count = round_to_bucket(len(rows), minimum_step=128, steps_per_doubling=4)
    target_count = round_up(max(len(term.row) for term in targets), 2 * row_count)
    if groups:
        count = round_up(len(groups.group), 2 * row_count)
        groups = tree_map_only(Tensor, lambda values: _pad_zeros(values, count), groups)
    return PackedBatch(
        PackedTree(
            _pad_zeros(tokens, node_count),
            _pad_zeros(positions, node_count),
            _pad_layout(layout, len(tokens), node_count),
        ),
        _pad_zeros(rows, row_count),
        Targets(*(TokenTargets(*(_pad_zeros(values, target_count) for values in term)) for term in targets)),
        groups,
    )


def _pad_zeros(values: Tensor, length: int) -> Tensor:
    return nn.functional.pad(values, (0, length - len(values)))


def _pad_layout(layout: AttentionLayout, used_nodes: int, node_count: int) -> AttentionLayout:
    """Append segments that contain only padding nodes, then empty segments."""
    used_keys, extra_nodes = len(layout.key_indices), node_count - used_nodes
    key_count = round_up(used_keys + extra_nodes, node_count)
    segment_count = round_to_bucket(len(layout.query_offsets) - 1 + _PADDING_SEGMENT_COUNT, minimum_step=64)
    steps = torch.arange(1, segment_count + 2 - len(layout.query_offsets)).clamp(max=_PADDING_SEGMENT_COUNT)
    query_offsets, key_offsets = (
        torch.cat([offsets, used + (total - used) * steps // _PADDING_SEGMENT_COUNT]).int()
        for offsets, used, total in (
            (layout.query_offsets, used_nodes, node_count),
            (layout.key_offsets, used_keys, key_count),
        )
    )
    key_indices = torch.cat([layout.key_indices, used_nodes + torch.arange(key_count - used_keys) % extra_nodes])
    max_key_count = round_to_bucket(int(key_offsets.diff().max()), minimum_step=256)
    return AttentionLayout(key_indices, query_offsets, key_offsets, max_key_count, None)
