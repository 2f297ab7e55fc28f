"""Groups a tree's segments into padded rectangles, for attention kernels that take a mask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from negaposi_recipe.batch import AttentionBuckets

_MAX_BLOCK_QUERIES = 256  # longer segments are split, which skips most of the masked area
# A bucket's padded area is at most factor * real area + slack. On a GPU, padding costs less than kernel launches.
_CPU_PADDING, _GPU_PADDING = (1.2, 2**12), (1.5, 2**20)


class _Block(NamedTuple):
    """The contiguous queries `start:stop`, with the union of their keys."""

    start: int
    stop: int
    keys: np.ndarray
    paths: list[np.ndarray]  # the path to the block's last query in each of its segments


def build_attention_buckets(segments: Sequence[np.ndarray], device_type: str, dtype: torch.dtype) -> AttentionBuckets:
    """Plan attention for `segments`, the node indices of each root-to-leaf path in depth-first order."""
    query_indices, key_indices, biases, slot_count = [], [], [], 0
    output_indices = np.empty(segments[-1][-1] + 1, np.int64)
    for bucket in _group_blocks(_build_blocks(segments), *(_GPU_PADDING if device_type == "cuda" else _CPU_PADDING)):
        height, width = max(block.stop - block.start for block in bucket), max(len(block.keys) for block in bucket)
        bias = np.full((len(bucket), 1, height, width), -np.inf, np.float32)
        for (block_bias,), block in zip(bias, bucket, strict=True):
            queries = np.arange(block.start, block.stop)
            block_bias[: len(queries), : len(block.keys)][_build_ancestor_mask(block)] = 0
            block_bias[len(queries) :, 0] = 0  # a fully masked row would be NaN
            output_indices[queries] = slot_count + np.arange(len(queries))
            slot_count += height
            query_indices.append(np.resize(queries, height))
            key_indices.append(np.resize(block.keys, width))
        biases.append(torch.from_numpy(bias).to(dtype))
    flat_queries, flat_keys = (torch.from_numpy(np.concatenate(parts)) for parts in (query_indices, key_indices))
    return AttentionBuckets(flat_queries, flat_keys, tuple(biases), torch.from_numpy(output_indices))


def _build_blocks(segments: Sequence[np.ndarray]) -> list[_Block]:
    """Split long segments. Merge a segment into the previous block if that gathers many shared keys only once."""
    blocks: list[_Block] = []
    for segment in segments:
        first, end = blocks[-1].stop if blocks else 0, segment[-1] + 1
        for start in range(first, end, _MAX_BLOCK_QUERIES):
            stop = min(start + _MAX_BLOCK_QUERIES, end)
            path = segment[: len(segment) - (end - stop)]
            block = _Block(start, stop, path, [path])
            shares_most_keys = blocks and 2 * (len(path) - (stop - start)) >= len(path)
            if shares_most_keys and stop - blocks[-1].start <= _MAX_BLOCK_QUERIES:
                last = blocks.pop()
                block = _Block(last.start, stop, np.append(last.keys, np.arange(start, stop)), [*last.paths, path])
            blocks.append(block)
    return blocks


def _build_ancestor_mask(block: _Block) -> np.ndarray:
    """Return the `[queries, keys]` mask of `block`."""
    mask, row = np.zeros((block.stop - block.start, len(block.keys)), bool), 0
    for path in block.paths:
        stop = path[-1] + 1 - block.start
        mask[row:stop, block.keys.searchsorted(path)], row = True, stop
    return mask & (block.keys <= np.arange(block.start, block.stop)[:, None])


def _group_blocks(blocks: list[_Block], factor: float, slack: int) -> list[list[_Block]]:
    buckets: list[list[_Block]] = []
    height = width = area = 0
    for block in sorted(blocks, key=lambda block: (block.start - block.stop) * len(block.keys)):
        rows, columns = block.stop - block.start, len(block.keys)
        height, width, area = max(height, rows), max(width, columns), area + rows * columns
        if not buckets or (len(buckets[-1]) + 1) * height * width > factor * area + slack:
            buckets.append([])
            height, width, area = rows, columns, rows * columns
        buckets[-1].append(block)
    return buckets
