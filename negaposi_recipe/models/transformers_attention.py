"""Plugs a caller's attention function into transformers models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
lazy from transformers import AttentionInterface

from negaposi_recipe.ops.attention import AttentionFunction
from negaposi_recipe.utils.attributes import replace_attribute

IMPLEMENTATION_NAME = "negaposi_tree"


@contextmanager
def use_custom_attention(model: Any) -> Iterator[None]:
    """Make the text layers of `model` call the function given as `layer_attention` to its `forward`."""
    AttentionInterface.register(IMPLEMENTATION_NAME, _forward_attention)
    with replace_attribute(model.config.get_text_config(decoder=True), "_attn_implementation", IMPLEMENTATION_NAME):
        yield


def _forward_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layer_attention: Callable[[int], AttentionFunction],
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take transformers' `[1, heads, nodes, head_dim]` inputs, and return `[1, nodes, heads, head_dim]`."""
    for name, feature in ("softcap", "soft-capped attention scores"), ("s_aux", "attention sinks"):
        if options.get(name) is not None:
            raise NotImplementedError(feature)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if scaling is not None and scaling != q.shape[-1] ** -0.5:
        q = q * (scaling * q.shape[-1] ** 0.5)
    return layer_attention(module.layer_idx)(q, k, v, dropout, sliding_window)[None], None
