"""Objectives that add to Eq. 4 a term on groups of tokens.

A group's margin is the sum of log p over its tokens in y+, minus that sum over its tokens in y-.
"""

from itertools import pairwise
from typing import Any

import torch
from rapidfuzz.distance import Prefix
from torch import Tensor
from torch.nn.functional import softplus

from negaposi_recipe.loss import LossRequirements, NegaPosiLoss
from negaposi_recipe.types import TokenGroup, TokenizedNegative


class GroupLoss(NegaPosiLoss):
    """Eq. 4 plus `weight` times the sum of `compute_group_loss` over the groups from `select_groups`."""

    uses_reference = False  # margins are relative to the reference model's
    needs_pairs = False  # a bad reply without a good one has no group
    is_mean_over_pairs = False  # otherwise the term shares the token denominator of Eq. 4

    def __init__(self, posi: float = 1.0, nega: float = 0.0, *, weight: float = 1.0, **options: Any) -> None:
        """`options` are the other arguments of `NegaPosiLoss`."""
        super().__init__(posi, nega, **options)
        if weight < 0:
            raise ValueError(f"loss.weight must be >= 0, got {weight}")
        self.weight = weight

    @property
    def requirements(self) -> LossRequirements:
        return super().requirements._replace(negatives=True)

    def select_groups(self, positive: list[int], negative: TokenizedNegative) -> list[TokenGroup]:
        raise NotImplementedError

    def compute_group_loss(self, margins: Tensor) -> Tensor:
        """Map `[groups]` margins to losses, which must be finite at 0."""
        raise NotImplementedError


class DPOLoss(GroupLoss):
    """-log sigmoid(`beta` * margin), on whole replies."""

    uses_reference = needs_pairs = is_mean_over_pairs = True

    def __init__(self, posi: float = 0.0, *, beta: float = 0.1, **options: Any) -> None:
        super().__init__(posi, **{"kl": 0.0} | options)
        self.beta = beta

    @property
    def requirements(self) -> LossRequirements:
        return super().requirements._replace(kept_tokens=True)

    def select_groups(self, positive: list[int], negative: TokenizedNegative) -> list[TokenGroup]:
        return [TokenGroup(range(len(positive)), range(len(negative.tokens)))] if positive else []

    def compute_group_loss(self, margins: Tensor) -> Tensor:
        return self.weight * softplus(-self.beta * margins)


class DivergenceContrastLoss(GroupLoss):
    """softplus(log p(bad token) - log p(good token)), where the replies first differ. The loss of `suppress`."""

    needs_pairs = True

    def __init__(self, posi: float = 1.0, nega: float = 0.5, *, weight: float = 4.0, **options: Any) -> None:
        super().__init__(posi, nega, weight=weight, **options)

    def select_groups(self, positive: list[int], negative: TokenizedNegative) -> list[TokenGroup]:
        index = Prefix.similarity(positive, negative.tokens)
        return [TokenGroup([index], [index])] if index < len(positive) else []

    def compute_group_loss(self, margins: Tensor) -> Tensor:
        return self.weight * softplus(-margins)


class FirstTokenLoss(GroupLoss):
    """The unlikelihood -log(1 - p) of the first token of each error."""

    automatic_kl = 8.0

    def __init__(self, posi: float = 1.0, *, weight: float = 16.0, **options: Any) -> None:
        super().__init__(posi, weight=weight, **options)

    def select_groups(self, positive: list[int], negative: TokenizedNegative) -> list[TokenGroup]:
        return [
            TokenGroup((), [index], negative.weights[index] if negative.weights else 1.0)
            for index, (previous, is_error) in enumerate(pairwise([False, *negative.errors]))
            if is_error and not previous
        ]

    def compute_group_loss(self, margins: Tensor) -> Tensor:
        return -self.weight * torch.log(-torch.expm1(-margins.clamp(min=1e-30)))
