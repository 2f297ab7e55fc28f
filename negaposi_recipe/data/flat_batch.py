"""A batch as one byte buffer, which is cheap to send between processes and needs one host-to-device copy."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from negaposi_recipe.batch import PackedBatch

_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class TensorSpec:
    start: int  # byte offsets
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class FlatBatch(NamedTuple):
    spec: Hashable  # a `PackedBatch` with a `TensorSpec` for each tensor; equal for batches of equal shapes
    buffer: np.ndarray


def flatten_batch(batch: PackedBatch) -> FlatBatch:
    buffer = bytearray()

    def append_tensor(tensor: Tensor) -> TensorSpec:
        buffer.extend(bytes(-len(buffer) % _ALIGNMENT))
        start = len(buffer)
        buffer.extend(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
        return TensorSpec(start, len(buffer), tensor.dtype, tuple(tensor.shape))

    spec = tree_map_only(Tensor, append_tensor, batch)
    return FlatBatch(spec, np.frombuffer(buffer, np.uint8))


def unflatten_batch(spec: Hashable, buffer: Tensor) -> PackedBatch:
    """Rebuild the batch on the device of `buffer`. Its tensors are copies, so compiled code sees no aliased inputs."""
    return tree_map_only(
        TensorSpec, lambda item: buffer[item.start : item.stop].clone().view(item.dtype).view(item.shape), spec
    )
