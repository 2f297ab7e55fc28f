"""The LM head and the loss, computed in chunks of rows so that the full logits are never materialized."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from negaposi_recipe.batch import Targets, TokenTargets
from negaposi_recipe.ops.linear import compute_weight_gradient, get_compute_dtype, linear_no_grad
from negaposi_recipe.ops.logprobs import compute_token_logprobs
from negaposi_recipe.utils.rounding import round_up

CHUNK_LOGIT_COUNT = 2**24
_GPU_CHUNK_FACTOR = 4
_GPU_VOCAB_ALIGNMENT = 64  # cuBLAS uses its fast kernels only for aligned sizes
_MIN_CHUNK_ROWS = 128  # smaller matmuls are memory-bound
# Maps the logits of a slice of rows, and that slice, to a vector.
ChunkFunction = Callable[[Tensor, slice], Tensor]
# Maps `[rows, vocab_size]` logits and their targets to a tuple of sums, of which the first is differentiated.
# Under autocast, each row of logits is shifted by a constant.
LossFunction = Callable[[Tensor, Targets], tuple[Tensor, ...]]


def _split_rows(hidden: Tensor, weight: Tensor) -> list[slice]:
    logit_count = CHUNK_LOGIT_COUNT * (1 if hidden.is_cpu else _GPU_CHUNK_FACTOR)
    count = -(-len(hidden) // max(_MIN_CHUNK_ROWS, logit_count // len(weight)))
    return [slice(len(hidden) * index // count, len(hidden) * (index + 1) // count) for index in range(count)]


def _cast_and_align(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `weight` to `dtype`, through `center_rows` if that rounds it. On a GPU, append zero rows for alignment."""
    row_count = len(weight) if weight.is_cpu else round_up(len(weight), _GPU_VOCAB_ALIGNMENT)
    if weight.dtype == dtype and row_count == len(weight):
        return weight
    aligned = weight.new_empty(row_count, weight.shape[1], dtype=dtype)
    aligned[len(weight) :].zero_()
    if weight.dtype == dtype:
        aligned[: len(weight)].copy_(weight)
    else:
        center_rows(weight.detach(), out=aligned[: len(weight)])
    return aligned


def restrict_targets(targets: TokenTargets, rows: slice) -> TokenTargets:
    """Renumber `rows` from 0 and give all other targets weight 0, which keeps shapes independent of the data."""
    inside = (targets.row >= rows.start) & (targets.row < rows.stop)
    return TokenTargets((targets.row - rows.start) * inside, targets.token, targets.weight * inside)


class _ChunkedSum(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, before its logits are freed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, function: ChunkFunction, train: bool) -> Tensor:
        dtype, vocab_size = get_compute_dtype(weight), len(weight)
        h, w = hidden.to(dtype), _cast_and_align(weight, dtype)
        grad_hidden = torch.empty_like(hidden) if train else None
        grad_weight, sums = None, []
        for rows in _split_rows(h, w):
            logits = linear_no_grad(h[rows], w)[:, :vocab_size].detach().requires_grad_(train)
            with torch.set_grad_enabled(train):
                terms = function(logits, rows)
                loss = terms[0]
            sums.append(terms.detach())
            if grad_hidden is not None:
                (grad,) = torch.autograd.grad(loss, logits)
                grad = nn.functional.pad(grad, (0, len(w) - vocab_size)) if len(w) > vocab_size else grad
                grad_hidden[rows] = linear_no_grad(grad, w.T)
                if ctx.needs_input_grad[1]:
                    chunk_grad = compute_weight_gradient(grad, h[rows], w, weight.dtype)[:vocab_size]
                    grad_weight = chunk_grad if grad_weight is None else grad_weight.add_(chunk_grad)
        ctx.grads = grad_hidden, grad_weight
        return torch.stack(sums).sum(0)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad if grad is None else grad.mul_(grad_outputs[0][0]) for grad in grads), None, None


class Head(NamedTuple):
    """The logits `hidden @ weight.T` of a batch's rows, computed on demand."""

    hidden: Tensor  # [rows, dim]; or the [rows, vocab_size] logits themselves, if `weight` is None
    weight: Tensor | None  # [vocab_size, dim]

    def sum_chunks(self, function: ChunkFunction) -> Tensor:
        """Return the sum of `function` over chunks of rows. Only its first element may be differentiated."""
        if self.weight is None:
            return function(self.hidden, slice(0, len(self.hidden)))
        return _ChunkedSum.apply(self.hidden, self.weight, function, torch.is_grad_enabled())

    def get_logits(self, rows: slice) -> Tensor:
        """Return the logits of `rows`, without a gradient."""
        if self.weight is None:
            return self.hidden[rows].detach()
        weight = _cast_and_align(self.weight.detach(), get_compute_dtype(self.weight))
        return linear_no_grad(self.hidden[rows], weight)[:, : len(self.weight)]

    @torch.no_grad()
    def compute_logprobs(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Return log p of `tokens[i]` in the row `rows[i]`, without a gradient."""
        if len(rows) < len(self.hidden):  # compute the logits of those rows only
            return Head(self.hidden[rows], self.weight).compute_logprobs(
                torch.arange(len(rows), device=rows.device), tokens
            )

        def compute_chunk(logits: Tensor, chunk: slice) -> Tensor:
            inside = restrict_targets(TokenTargets(rows, tokens, torch.ones_like(rows)), chunk)
            return compute_token_logprobs(logits, inside.row, tokens)[0] * inside.weight

        return self.sum_chunks(compute_chunk)


def compute_logprobs(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    """Return the `[rows]` log-probabilities of `tokens` under the logits `hidden @ weight.T`."""
    return torch.cat(
        [
            linear_no_grad(hidden[rows], weight).float().log_softmax(-1).gather(1, tokens[rows, None])[:, 0]
            for rows in _split_rows(hidden, weight)
        ]
    )


def center_rows(weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Subtract the mean row from an LM head's `weight`, which leaves the probabilities unchanged.

    GPT-2's logits are near -100, where bf16 has a resolution of 0.5.
    """
    return torch.sub(weight, weight.mean(0), out=out)
