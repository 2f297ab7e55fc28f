"""Token selection from logits, without host synchronization."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.ops.logprobs import find_argmax


def draw_uniforms(requests: Sequence[GenerationRequest], sampling: SamplingParams | None, step_count: int) -> Tensor:
    """Return the `[step_count, requests]` random numbers of each request's next tokens."""
    if sampling is None:
        return torch.zeros(step_count, len(requests))
    return torch.tensor(
        [
            [Random(f"{sampling.seed} {r.key} {len(r.tokens) + step}").random() for r in requests]
            for step in range(step_count)
        ]
    )


def sample_next_tokens(logits: Tensor, uniforms: Tensor, sampling: SamplingParams | None) -> Tensor:
    """Return `[rows]` tokens for `[rows, vocab_size]` logits: greedy, or by inverting the CDF at `uniforms`."""
    if sampling is None:
        return find_argmax(logits)
    probabilities, order = (logits.float() / sampling.temperature).softmax(-1), None
    if sampling.top_p < 1:  # the sort can cost more than the model
        probabilities, order = probabilities.sort(descending=True)
        probabilities *= probabilities.cumsum(-1) - probabilities < sampling.top_p
    cumulative = probabilities.cumsum(-1)
    indices = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
    return (indices if order is None else order.gather(1, indices))[:, 0]
