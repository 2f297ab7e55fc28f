"""Builds the `loss` component, with what the rest of the recipe must know about it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from negaposi_recipe.batch import PackedBatch, Targets, TokenTargets
from negaposi_recipe.config.instantiation import instantiate_component
from negaposi_recipe.config.schema import LossConfig
from negaposi_recipe.group_loss import GroupLoss
from negaposi_recipe.loss import LossRequirements, NegaPosiLoss, Terms
from negaposi_recipe.ops.head import Head, LossFunction
from negaposi_recipe.ops.terms import EXTRA_TERM_NAMES, ExtraTerms
from negaposi_recipe.types import Example, GroupSelector
from negaposi_recipe.utils.errors import UserError

TERM_NAMES = (*Terms._fields, *EXTRA_TERM_NAMES)


@dataclass(frozen=True)
class Objective:
    loss: LossFunction  # ignores targets of weight 0
    requirements: LossRequirements
    has_static_shapes: bool  # the loss never synchronizes with the host, so it can be captured in a CUDA graph
    kl: float = 0.0
    group_loss: GroupLoss | None = None

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl or (self.group_loss and self.group_loss.uses_reference))

    @property
    def select_groups(self) -> GroupSelector | None:
        return self.group_loss.select_groups if self.group_loss else None

    def get_group_scale(self, token_count: float, pair_count: float) -> float:
        """Return the factor of the group terms, given that the whole loss is divided by `token_count`."""
        return token_count / max(pair_count, 1) if self.group_loss and self.group_loss.is_mean_over_pairs else 1.0

    def build_extra_terms(
        self, batch: PackedBatch, reference: Callable[[PackedBatch], Head], group_scale: Tensor | float
    ) -> ExtraTerms:
        """`reference` returns the reference model's head, and is called only if the objective uses it."""
        head = reference(batch) if self.uses_reference else None
        if not self.group_loss:
            return ExtraTerms(self.kl, reference=head)
        return ExtraTerms(
            self.kl, self.group_loss.compute_group_loss, group_scale, self.group_loss.uses_reference, head
        )


def resolve_kl(setting: float | str, loss: Any, examples: Sequence[Example]) -> float:
    """Resolve `loss.kl`. Good replies anchor the distribution themselves, and the KL term would work against them."""
    if not isinstance(setting, str):
        return setting
    weight = getattr(loss, "automatic_kl", NegaPosiLoss.automatic_kl)
    return weight * (2 * sum(not example.response for example in examples) > len(examples))


def build_objective(config: LossConfig) -> Objective:
    """Instantiate the loss. One without a `requirements` attribute has those of Eq. 4 with the config's weights."""
    loss = instantiate_component(config, "loss")
    if not (config.posi or config.nega or config.error or isinstance(loss, GroupLoss)):
        raise UserError("loss.posi, loss.nega and loss.error are all 0. At least one must be > 0.")
    return wrap_loss(
        loss, resolve_kl(config.kl, loss, []), NegaPosiLoss(config.posi, config.nega, config.error, config.kept)
    )


def wrap_loss(loss: Any, kl: float, default: NegaPosiLoss | None = None) -> Objective:
    """Wrap a loss. Without a `requirements` attribute, it has those of `default`."""
    requirements = getattr(loss, "requirements", (default or NegaPosiLoss()).requirements)
    if kl:
        requirements = requirements._replace(negatives=True, kept_tokens=True)
    is_built_in = type(loss).__module__.startswith("negaposi_recipe.")
    function = loss if is_built_in else functools.partial(_call_without_padding, loss)
    return Objective(function, requirements, is_built_in, kl, loss if isinstance(loss, GroupLoss) else None)


def _call_without_padding(loss: LossFunction, logits: Tensor, targets: Targets) -> tuple[Tensor, ...]:
    """Remove targets of weight 0, because a user's loss may ignore weights."""
    return loss(logits, Targets(*(TokenTargets(*(part[term.weight != 0] for part in term)) for term in targets)))
