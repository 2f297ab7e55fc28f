"""Evaluates an objective on a head: the loss's token terms, a KL term, and terms that couple several tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from negaposi_recipe.batch import GroupTargets, PackedBatch, Targets, TokenTargets
from negaposi_recipe.ops.head import Head, LossFunction, restrict_targets
from negaposi_recipe.ops.logprobs import compute_token_logprobs

EXTRA_TERM_NAMES = ("kl", "group")  # appended to the loss's own terms


class ExtraTerms(NamedTuple):
    kl: float = 0.0  # the weight of KL(reference, model) on the kept tokens
    group_loss: Callable[[Tensor], Tensor] | None = None  # maps each group's margin to its loss
    group_scale: Tensor | float = 1.0
    relative_margins: bool = False  # subtract the reference's margins
    reference: Head | None = None


def compute_terms(head: Head, batch: PackedBatch, loss: LossFunction, extra: ExtraTerms) -> Tensor:
    """Return the terms of `loss`, with the extra ones appended and added to the first, the differentiable total."""
    group_total, linear = (
        _linearize_groups(head, batch.groups, extra) if batch.groups and extra.group_loss else (0.0, None)
    )

    def compute_chunk(logits: Tensor, rows: slice) -> Tensor:
        targets = Targets(*(restrict_targets(term, rows) for term in batch.targets))
        total, *terms = loss(logits, targets)
        kl = group = torch.zeros_like(total)
        if extra.kl and extra.reference:
            kl = _compute_kl(extra.reference.get_logits(rows), logits, targets.kept)
            total = total + extra.kl * kl
        if linear:
            row, token, slope = restrict_targets(linear, rows)
            surrogate = (slope * compute_token_logprobs(logits, row, token)[0]).sum()
            group = group + group_total * (rows.start == 0)
            total = total + group + (surrogate - surrogate.detach())
        return torch.stack([total, *(term.detach() for term in (*terms, kl, group))])

    return head.sum_chunks(compute_chunk)


def _linearize_groups(head: Head, groups: GroupTargets, extra: ExtraTerms) -> tuple[Tensor, TokenTargets]:
    """Return the groups' loss, and its derivative by each token's log p, which splits its gradient among chunks."""
    assert extra.group_loss
    rows, tokens, signs = groups.tokens
    logprobs = head.compute_logprobs(rows, tokens)
    if extra.relative_margins and extra.reference:
        logprobs = logprobs - extra.reference.compute_logprobs(rows, tokens)
    margins = logprobs.new_zeros(len(groups.weight)).index_add_(0, groups.group, signs * logprobs).requires_grad_()
    with torch.enable_grad():
        total = (groups.weight * extra.group_loss(margins)).sum() * extra.group_scale
    (slopes,) = torch.autograd.grad(total, margins)
    return total.detach(), TokenTargets(rows, tokens, slopes[groups.group] * signs)


def _compute_kl(reference_logits: Tensor, logits: Tensor, targets: TokenTargets) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    reference, log_p = reference_logits.log_softmax(-1, dtype=dtype), logits.log_softmax(-1, dtype=dtype)
    return (targets.weight * (reference.exp() * (reference - log_p)).sum(-1)[targets.row]).sum()
