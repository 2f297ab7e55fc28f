"""The three-term loss. With p(t) the probability of token t, and E the error tokens of y-:

(1) L_posi  = - sum over t in y+ of log p(t)
(2) L_nega  = - sum over t in E of log(1 - p(t))  -  kept * sum over the other t in y- of log p(t)
(3) L_error = - sum over t in E of log p(t)
(4) L       = posi * L_posi + nega * L_nega + error * L_error
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from negaposi_recipe.batch import Targets, TokenTargets
from negaposi_recipe.ops.logprobs import compute_token_logprobs

__all__ = ["LossRequirements", "NegaPosiLoss", "Targets", "Terms", "TokenTargets"]


class LossRequirements(NamedTuple):
    """What the rest of the recipe must know about an objective."""

    negatives: bool  # if False, training builds no negatives
    kept_tokens: bool  # if False, mined negatives are truncated after their last error
    reinforces_errors: bool  # if True, rejected and mined replies need `teach_rejected`


class Terms(NamedTuple):
    """Scalar sums, not means, so that they add up over chunks, microbatches and processes."""

    loss: Tensor  # Eq. 4
    posi: Tensor  # Eq. 1
    nega: Tensor  # Eq. 2
    error: Tensor  # Eq. 3
    kept: Tensor  # Eq. 2's second sum, unweighted
    error_p: Tensor  # the sum of p over E


class NegaPosiLoss(nn.Module):
    """Eq. 4. The defaults make marked errors less likely; the paper's weights are (1, 0.5, 0.8, 1).

    `kl` is `loss.kl` for `NegaPosiTrainer`. It needs a reference model, so `forward` does not compute it.
    """

    automatic_kl = 1.0  # the value of `kl="auto"` if most examples have no good reply

    def __init__(
        self, posi: float = 1.0, nega: float = 0.5, error: float = 0.0, kept: float = 0.0, kl: float | str = "auto"
    ) -> None:
        super().__init__()
        for name, value in {"posi": posi, "nega": nega, "error": error, "kept": kept}.items():
            if value < 0:
                raise ValueError(f"loss.{name} must be >= 0, got {value}")
        self.posi, self.nega, self.error, self.kept, self.kl = posi, nega, error, kept, kl

    @property
    def requirements(self) -> LossRequirements:
        return LossRequirements(bool(self.nega or self.error), bool(self.kept), bool(self.error))

    def forward(self, logits: Tensor, targets: Targets) -> Terms:
        """Compute the terms.

        Args:
            logits: `[rows, vocab_size]`
            targets: For each of y+, the kept tokens and E, the `[n]` tensors `row`, `token` and `weight`.

        Returns:
            Scalar sums. Divide them by the number of y+ tokens in the whole optimizer step.
        """
        rows, tokens, weights = (torch.cat(parts).to(logits.device) for parts in zip(*targets, strict=True))
        sizes = [len(term.row) for term in targets]
        log_p, log_complement = compute_token_logprobs(logits, rows, tokens)
        l_posi, l_kept, l_error = (-part.sum() for part in (weights * log_p).split(sizes))
        l_nega = -(weights * log_complement).split(sizes)[2].sum() + self.kept * l_kept
        loss = self.posi * l_posi + self.nega * l_nega + self.error * l_error
        return Terms(loss, l_posi, l_nega, l_error, l_kept, (weights * log_p.exp()).split(sizes)[2].sum())
