"""Trains the embedding of an untrained end-of-turn token, which adapters on the blocks alone cannot learn to emit."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from negaposi_recipe.models.backbone import Backbone

_MIN_RELATIVE_DISTANCE = 0.25
_ORIGINAL, _UPDATE = ".parametrizations.weight.original", ".parametrizations.weight.0.update"


def is_token_untrained(head_weight: Tensor, token: int) -> bool:
    """Return whether the token's row is close to another row or to the mean row, so that no hidden state selects it."""
    chunks = head_weight.detach().split(8192)
    mean = sum(chunk.float().sum(0) for chunk in chunks) / len(head_weight)
    to_mean, to_token = (
        torch.cat([(chunk - point).norm(dim=1) for chunk in chunks]) for point in (mean, head_weight[token].float())
    )
    to_token[token] = to_mean[token]
    return bool(to_token.min() < _MIN_RELATIVE_DISTANCE * to_mean.median())


class _RowUpdate(nn.Module):
    token: Tensor

    def __init__(self, weight: Tensor, token: int) -> None:
        super().__init__()
        self.disabled = False
        self.update = nn.Parameter(torch.zeros(1, weight.shape[1], device=weight.device))
        self.register_buffer("token", torch.tensor([token], device=weight.device))

    def forward(self, weight: Tensor) -> Tensor:
        return weight if self.disabled else weight.index_add(0, self.token, self.update.to(weight.dtype))


def add_token_update(model: Backbone, token: int) -> None:
    """Add a trainable vector to the token's row of the LM head, and of the input embedding if that is tied to it."""
    weight = model.lm_head_weight
    update = _RowUpdate(weight, token)
    for module in {module for module in model.token_modules if module.weight is weight}:
        parametrize.register_parametrization(module, "weight", update)


def merge_token_updates(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the updated embedding matrices in a state dict, under their plain names."""
    merged = {}
    for name in [name.removesuffix(_ORIGINAL) for name in weights if name.endswith(_ORIGINAL)]:
        token = weights[name + _UPDATE.replace("update", "token")]
        merged[f"{name}.weight"] = weights[name + _ORIGINAL].float().index_add(0, token, weights[name + _UPDATE])
    return merged
