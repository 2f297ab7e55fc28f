"""Attention over a packed prefix tree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from negaposi_recipe.batch import AttentionBuckets, AttentionLayout, PackedTree
from negaposi_recipe.ops.dropout import apply_dropout

_LONG_KEY_COUNT = 1024
# Takes q, k, v, the dropout probability and optionally a window, like `compute_tree_attention`.
AttentionFunction = Callable[..., Tensor]


def compute_tree_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None, *, tree: PackedTree
) -> Tensor:
    """Attend from each node to itself and its ancestors, with scores scaled by `head_dim ** -0.5`.

    Args:
        q: `[nodes, heads, head_dim]`
        k: `[nodes, kv_heads, head_dim]`
        v: `[nodes, kv_heads, head_dim]`
        dropout: The dropout probability of attention weights.
        window: The size of a sliding window, the node itself included.
        tree: The packed nodes.

    Returns:
        `[nodes, heads, head_dim]`
    """
    layout = tree.layout
    if layout.buckets is None:
        k, v = (_GatherKeys.apply(x.to(v.dtype), layout.key_indices) for x in (k, v))
        return run_flash_attention(q.to(v.dtype), k, v, dropout, window, layout)
    buckets = (
        _apply_window(layout.buckets, tree.positions, window)
        if window and window < layout.max_key_count
        else layout.buckets
    )
    return _attend_in_buckets(q, k, v, dropout, buckets)


def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    if device.type != "cuda" or head_dim % 8:
        return False
    x = torch.empty(1, 1, 8, head_dim, device=device, dtype=dtype, requires_grad=True)
    return torch.backends.cuda.can_use_flash_attention(torch.backends.cuda.SDPAParams(x, x, x, None, 0.1, True, False))


def run_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, layout: AttentionLayout
) -> Tensor:
    """Run variable-length FlashAttention on gathered `[keys, kv_heads, head_dim]` keys and values."""
    # The public `varlen_attn` calls this operator too, but has no dropout.
    offsets, length = (layout.query_offsets, layout.key_offsets), layout.max_key_count
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(q, k, v, *offsets, length, length, dropout, True, False, **limits)[0]


class _GatherKeys(torch.autograd.Function):
    """`index_select`, whose backward pass sums the gradients of a node's copies in at least fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.node_count = x.shape[0]
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        total = wide.new_zeros(ctx.node_count, *grad.shape[1:]).index_add_(0, ctx.saved_tensors[0], wide)
        return total.to(grad.dtype), None


def _apply_window(buckets: AttentionBuckets, positions: Tensor, window: int) -> AttentionBuckets:
    queries, keys = (
        positions[indices].split([len(bias) * bias.shape[dim] for bias in buckets.biases])
        for indices, dim in ((buckets.query_indices, 2), (buckets.key_indices, 3))
    )
    biases = []
    for bias, query, key in zip(buckets.biases, queries, keys, strict=True):
        is_distant = query.view(len(bias), 1, -1, 1) - key.view(len(bias), 1, 1, -1) >= window
        biases.append(bias + is_distant * bias.new_full((), torch.finfo(bias.dtype).min))  # finite, for padding rows
    return buckets._replace(biases=tuple(biases))


def _attend_in_buckets(q: Tensor, k: Tensor, v: Tensor, dropout: float, buckets: AttentionBuckets) -> Tensor:
    if (group_size := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, group_size, -1).flatten(1, 2) for x in (k, v))
    biases = [bias.to(q.dtype) for bias in buckets.biases]

    def gather_blocks(x: Tensor, indices: Tensor, dim: int) -> list[Tensor]:
        x, sizes = x.index_select(0, indices), [len(bias) * bias.shape[dim] for bias in biases]
        parts = x.split(sizes) if len(sizes) > 1 else [x]  # the backward pass of a split copies
        return [part.unflatten(0, (len(bias), -1)).transpose(1, 2) for part, bias in zip(parts, biases, strict=True)]

    queries = gather_blocks(q, buckets.query_indices, 2)
    keys, values = (gather_blocks(x, buckets.key_indices, 3) for x in (k, v))
    outputs = [
        _attend_with_bias(*inputs, dropout).transpose(1, 2).flatten(0, 1)
        for inputs in zip(queries, keys, values, biases, strict=True)
    ]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, buckets.output_indices)


def _attend_with_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    # The fused CPU kernel has no dropout. In bf16 it is slower than matmuls, so it is used only to save memory.
    if not q.is_cpu or (dropout == 0 and (q.dtype != torch.bfloat16 or k.shape[2] > _LONG_KEY_COUNT)):
        return scaled_dot_product_attention(q, k, v, bias, dropout)
    scores = torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5)
    return apply_dropout(scores.softmax(-1), dropout) @ v
