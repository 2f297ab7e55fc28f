"""log p and log(1 - p) of selected tokens, both exact where p rounds to 0 or 1."""

from typing import Any

import torch
from torch import Tensor, nn


class _SplitLogits(torch.autograd.Function):
    """Returns the selected logits and each row's logsumexp without its top logit, both minus that top logit.

    It keeps one fp32 copy of the logits, in which the backward pass builds the gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_tokens: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        values = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        selected, top = values[rows, tokens], values.gather(1, top_tokens)
        second = values.scatter_(1, top_tokens, -torch.inf).amax(1, keepdim=True)
        total = values.sub_(second).exp_().sum(1, keepdim=True)
        ctx.save_for_backward(values, total, top_tokens, rows, tokens)
        ctx.dtype = logits.dtype
        # Relative to the top logit, the results keep their precision when all logits share a large offset.
        return selected - top[rows, 0], (second - top + total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad_selected, grad_rest), (values, total, top_tokens, rows, tokens) = grads, ctx.saved_tensors
        grad_selected = grad_selected * (tokens != top_tokens[rows, 0])
        grad = values.mul_(grad_rest[:, None] / total)
        grad.scatter_(1, top_tokens, -grad_rest.index_add(0, rows, grad_selected)[:, None])
        grad.view(-1).index_add_(0, rows * grad.shape[1] + tokens, grad_selected)
        return grad.to(ctx.dtype), None, None, None


def compute_token_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return log p and log(1 - p), each `[n]`, of `tokens[i]` in the row `rows[i]` of `[rows, vocab_size]` logits."""
    top_tokens = find_argmax(logits.detach())[:, None]
    selected, rest = _SplitLogits.apply(logits, top_tokens, rows, tokens)
    rest, is_top = rest[rows], tokens == top_tokens[rows, 0]
    log_p = selected - nn.functional.softplus(rest)
    # Any token but the top one has p <= 0.5, where log1p is exact.
    log_complement = torch.log1p(-log_p.masked_fill(is_top, -1).exp())
    return log_p, torch.where(is_top, nn.functional.logsigmoid(rest), log_complement)


def find_argmax(logits: Tensor) -> Tensor:
    """Return `logits.argmax(-1)`. On the CPU, NumPy's is vectorized and torch's is not."""
    if logits.is_cpu:
        return torch.from_numpy(logits.to(torch.promote_types(logits.dtype, torch.float32)).numpy().argmax(-1))
    return logits.argmax(-1)
