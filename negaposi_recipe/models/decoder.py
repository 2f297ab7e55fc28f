"""Runs the modules of a torchtune decoder on a flat row of tokens, with a caller-supplied attention function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchtune.modules import (
    MultiHeadAttention,
    TiedLinear,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)

from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.gpt2 import GPT2
from negaposi_recipe.ops.attention import AttentionFunction
from negaposi_recipe.ops.linear import Linear, apply_linear, get_compute_dtype
from negaposi_recipe.utils.errors import UserError


def _check_module_type(module: object, *supported_types: type) -> None:
    if type(module) not in supported_types:
        raise UserError(f"model: {type(module).__name__} modules are not supported on packed trees.")


class DecoderBlock(nn.Module):
    """The submodules of a torchtune layer, under the same names."""

    def __init__(self, layer: TransformerSelfAttentionLayer) -> None:
        super().__init__()
        _check_module_type(layer, TransformerSelfAttentionLayer)
        _check_module_type(layer.attn, MultiHeadAttention)
        self.compile_training = False
        self.sa_norm, self.attn, self.sa_scale = layer.sa_norm, layer.attn, layer.sa_scale
        self.mlp_norm, self.mlp, self.mlp_scale = layer.mlp_norm, layer.mlp, layer.mlp_scale
        for module in self.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear

    def forward(self, x: Tensor, positions: Tensor, attend: AttentionFunction, rows: Tensor | None) -> Tensor:
        compute = _compile_block() if self.compile_training and self.training else DecoderBlock.compute_output
        return compute(self, x, positions, attend, rows)

    def _project_qkv(self, h: Tensor) -> Sequence[Tensor]:
        projections = self.attn.q_proj, self.attn.k_proj, self.attn.v_proj
        if h.is_cpu or not self.training or any(type(projection) is not Linear for projection in projections):
            return [projection(h) for projection in projections]
        # On a GPU, one large matmul is faster than three small ones.
        weight = torch.cat([projection.weight for projection in projections])
        bias = None if projections[0].bias is None else torch.cat([projection.bias for projection in projections])
        return apply_linear(h, weight, bias).split([projection.out_features for projection in projections], -1)

    def compute_output(self, x: Tensor, positions: Tensor, attend: AttentionFunction, rows: Tensor | None) -> Tensor:
        attn, h = self.attn, self.sa_norm(x).to(get_compute_dtype(x))  # cast once, not per projection
        q, k, v = (part.unflatten(-1, (-1, attn.head_dim)) for part in self._project_qkv(h))
        if attn.pos_embeddings is not None:
            q, k = (attn.pos_embeddings(module[None], input_pos=positions[None])[0] for module in (q, k))
        if attn.q_norm is not None:
            q, k = attn.q_norm(q), attn.k_norm(k)
        attended = attend(q, k, v, attn.attn_dropout if self.training else 0.0).flatten(1)
        if rows is not None:
            x, attended = x.index_select(0, rows), attended.index_select(0, rows)
        x = x + self.sa_scale(attn.output_proj(attended))
        return x + self.mlp_scale(self.mlp(self.mlp_norm(x)))


@functools.cache
def _compile_block() -> Callable[..., Tensor]:
    """Compile once for all blocks and batch shapes."""
    return torch.compile(DecoderBlock.compute_output, dynamic=True)


class TreeDecoder(Backbone):
    """Wraps the submodules of a torchtune decoder, and has the same state dict."""

    def __init__(self, model: TransformerDecoder) -> None:
        super().__init__()
        _check_module_type(model, TransformerDecoder, GPT2)
        _check_module_type(model.output, nn.Linear, TiedLinear)
        if getattr(model.output, "bias", None) is not None:
            raise UserError("model: a bias in the output layer is not supported.")
        self.tok_embeddings, self.norm = model.tok_embeddings, model.norm
        self.pos_embeddings = getattr(model, "pos_embeddings", None)
        self.dropout = getattr(model, "dropout", nn.Identity())
        self.layers = nn.ModuleList(DecoderBlock(layer) for layer in model.layers)
        self.output = model.output if isinstance(model.output, nn.Linear) else None
        self.checkpoint_activations = False
        attention = model.layers[0].attn
        self.kv_shape = len(self.layers), attention.num_kv_heads, attention.head_dim

    @property
    def blocks(self) -> nn.ModuleList:
        return self.layers

    @property
    def token_modules(self) -> tuple[Any, Any]:
        return self.tok_embeddings, self.output or self.tok_embeddings

    def enable_activation_checkpointing(self) -> None:
        self.checkpoint_activations = True

    def compile_blocks(self) -> None:
        for block in self.modules():
            if isinstance(block, DecoderBlock):
                block.compile_training = True

    def replace_lm_head(self, weight: Tensor) -> None:
        self.output = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.output.weight = nn.Parameter(weight, requires_grad=False)

    def compute_hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Callable[[int], AttentionFunction],
        rows: Tensor | None = None,
    ) -> Tensor:
        """The last layer's MLP runs on `rows` only."""
        x = self.tok_embeddings(tokens)
        if self.pos_embeddings is not None:
            x = x + self.pos_embeddings(positions)
        x = self.dropout(x)
        for index, layer in enumerate(self.layers):
            inputs = x, positions, attention(index), rows if layer is self.layers[-1] else None
            recompute = self.checkpoint_activations and self.training
            x = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return self.norm(x)
