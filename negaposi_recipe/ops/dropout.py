"""Dropout with a faster random number generator on the CPU."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


def apply_dropout(x: Tensor, p: float) -> Tensor:
    if p == 0 or not x.is_cpu:
        return nn.functional.dropout(x, p) if p else x
    # Seed from torch's generator, which the engine seeds and activation checkpointing restores.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]  # four 16-bit values per draw
    threshold = min(round(p * _LEVELS), _LEVELS - 1)
    keep = torch.from_numpy((bits >= threshold).view(np.uint8)).view(x.shape).to(x.dtype)
    return (x * keep).mul_(_LEVELS / (_LEVELS - threshold))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p if self.training else 0)
