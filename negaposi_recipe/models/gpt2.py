"""GPT-2 built from torchtune's modules, and conversion of its weights to and from transformers' layout."""

from typing import Any

import torch
from torch import Tensor, nn
from torchtune.models.convert_weights import get_mapped_key
from torchtune.modules import (
    FeedForward,
    MultiHeadAttention,
    TiedLinear,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)

from negaposi_recipe.ops.dropout import Dropout


class GPT2(TransformerDecoder):
    """Adds learned positions to the token embeddings."""

    def __init__(self, *, pos_embeddings: nn.Embedding, dropout: nn.Module, **parts: Any) -> None:
        super().__init__(**parts)
        self.pos_embeddings, self.dropout = pos_embeddings, dropout

    def forward(self, tokens: Tensor, *, mask: Tensor | None = None, input_pos: Tensor | None = None) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device) if input_pos is None else input_pos
        h = self.dropout(self.tok_embeddings(tokens) + self.pos_embeddings(positions))
        for layer in self.layers:
            h = layer(h, mask=mask, input_pos=input_pos)
        return self.unembed(h)


def build_gpt2(
    vocab_size: int = 50257,
    num_layers: int = 12,
    num_heads: int = 12,
    embed_dim: int = 768,
    intermediate_dim: int | None = None,
    max_seq_len: int = 1024,
    norm_eps: float = 1e-5,
    embed_dropout: float = 0.1,
    attn_dropout: float = 0.1,
    resid_dropout: float = 0.1,
) -> GPT2:
    head_dim, hidden_dim = embed_dim // num_heads, intermediate_dim or 4 * embed_dim

    def build_layer() -> TransformerSelfAttentionLayer:
        attention = MultiHeadAttention(
            embed_dim=embed_dim,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=head_dim,
            max_seq_len=max_seq_len,
            attn_dropout=attn_dropout,
            **{f"{name}_proj": nn.Linear(embed_dim, embed_dim) for name in ("q", "k", "v", "output")},
        )
        mlp = FeedForward(
            gate_proj=nn.Linear(embed_dim, hidden_dim),
            down_proj=nn.Linear(hidden_dim, embed_dim),
            activation=nn.GELU(approximate="tanh"),
        )
        return TransformerSelfAttentionLayer(
            attention,
            mlp,
            sa_norm=nn.LayerNorm(embed_dim, norm_eps),
            mlp_norm=nn.LayerNorm(embed_dim, norm_eps),
            sa_scale=Dropout(resid_dropout),  # the scale modules are applied to the residual branch
            mlp_scale=Dropout(resid_dropout),
        )

    embeddings = nn.Embedding(vocab_size, embed_dim)
    return GPT2(
        tok_embeddings=embeddings,
        pos_embeddings=nn.Embedding(max_seq_len, embed_dim),
        dropout=Dropout(embed_dropout),
        layers=[build_layer() for _ in range(num_layers)],
        max_seq_len=max_seq_len,
        num_heads=num_heads,
        head_dim=head_dim,
        norm=nn.LayerNorm(embed_dim, norm_eps),
        output=TiedLinear(embeddings),
    )


# transformers stores q, k and v as one matrix, which is mapped to q's name and then split.
FROM_HF = {
    "wte": "tok_embeddings",
    "wpe": "pos_embeddings",
    "ln_f": "norm",
    "h.{}.ln_1": "layers.{}.sa_norm",
    "h.{}.ln_2": "layers.{}.mlp_norm",
    "h.{}.attn.c_attn": "layers.{}.attn.q_proj",
    "h.{}.attn.c_proj": "layers.{}.attn.output_proj",
    "h.{}.mlp.c_fc": "layers.{}.mlp.w1",
    "h.{}.mlp.c_proj": "layers.{}.mlp.w2",
}
TO_HF = {tune_name: f"transformer.{hf_name}" for hf_name, tune_name in FROM_HF.items()}


def get_qkv_names(name: str) -> list[str]:
    return [name.replace("q_proj", f"{part}_proj") for part in "qkv"]


def _transpose_conv1d(name: str, tensor: Tensor) -> Tensor:
    """transformers' Conv1D stores a linear layer's weight transposed."""
    return tensor.T.contiguous() if name.startswith("layers") and tensor.dim() == 2 else tensor


def convert_hf_to_tune(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for key, tensor in weights.items():
        if key.endswith((".attn.bias", ".attn.masked_bias")):  # stored causal masks
            continue
        module, _, kind = key.removeprefix("transformer.").rpartition(".")
        name = f"{get_mapped_key(module, FROM_HF)}.{kind}"
        names = get_qkv_names(name) if "q_proj" in name else [name]
        for name, part in zip(names, tensor.chunk(len(names), dim=-1), strict=True):
            converted[name] = (
                _transpose_conv1d(name, part).clone() if part.dim() == 1 else _transpose_conv1d(name, part)
            )
    return converted


def convert_tune_to_hf(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, tensor in weights.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        joined = torch.cat([weights[part] for part in get_qkv_names(name)]) if "q_proj" in name else tensor
        module, _, kind = name.rpartition(".")
        converted[f"{get_mapped_key(module, TO_HF)}.{kind}"] = _transpose_conv1d(name, joined)
    return converted
