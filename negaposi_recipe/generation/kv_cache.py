"""The keys and values of the sequences being generated."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from negaposi_recipe.data.prefix_tree import PrefixTree, get_batch_format
from negaposi_recipe.generation.requests import GenerationRequest
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.ops.attention import compute_tree_attention
from negaposi_recipe.utils.device import move_to_device


class KVCache:
    """One slot per sequence.

    Args:
        model: The decoder.
        store: `[slots, layers, 2, kv_heads, length, head_dim]`, finite everywhere, because masks do not hide NaN.
    """

    def __init__(self, model: Backbone, store: Tensor) -> None:
        self.model, self.store = model, store
        self.batch_format = get_batch_format(model, store.dtype)

    def prefill(self, requests: Sequence[GenerationRequest], first_slot: int) -> Tensor:
        """Fill consecutive slots with the prompts of `requests`, computed as one prefix tree.

        Returns:
            `[rows, dim]` hidden states: for each request, those that predict its reference, or else its first token.
        """
        tree = PrefixTree([request.prompt + request.reference[:-1] for request in requests])
        lengths = [len(request.prompt) for request in requests]
        indices = np.hstack(
            [[np.full(n, first_slot + i), np.arange(n), tree.paths[i][:n]] for i, n in enumerate(lengths)]
        )
        rows = np.concatenate([path[length - 1 :] for path, length in zip(tree.paths, lengths, strict=True)])
        inputs = tree.to_tensors(self.batch_format), torch.from_numpy(indices), torch.from_numpy(rows)
        packed, (slots, positions, nodes), device_rows = move_to_device(inputs, self.store.device)

        def compute_attention(
            layer_store: Tensor, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None
        ) -> Tensor:
            for cached, values in zip(layer_store.unbind(1), (k, v), strict=True):
                cached[slots, :, positions] = values.index_select(0, nodes).to(cached.dtype)
            return compute_tree_attention(q, k, v, dropout, window, tree=packed)

        return self.model.compute_hidden(
            packed.tokens,
            packed.positions,
            lambda i: functools.partial(compute_attention, self.store[:, i]),
            device_rows,
        )

    def decode_step(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        """Append `[count]` tokens to the first slots, at `positions` < `length`. Return `[count, dim]` outputs."""
        slots = torch.arange(len(tokens), device=tokens.device)
        distances = (positions[:, None] - torch.arange(length, device=tokens.device))[:, None, None]

        @functools.cache
        def get_bias(window: int | None) -> Tensor:
            return torch.where((distances >= 0) & (distances < (window or length)), 0.0, -torch.inf).to(
                self.store.dtype
            )

        def compute_attention(
            layer_store: Tensor, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None
        ) -> Tensor:
            keys, values = layer_store.unbind(1)
            keys[slots, :, positions], values[slots, :, positions] = k.to(keys.dtype), v.to(keys.dtype)
            # GQA: reshape `q` to `[count, kv_heads, group_size, head_dim]` to avoid repeating `k` and `v`.
            return scaled_dot_product_attention(
                q.unflatten(1, (k.shape[1], -1)), keys, values, get_bias(window)
            ).flatten(1, 2)

        stores = self.store[: len(tokens), ..., :length, :].unbind(1)
        return self.model.compute_hidden(tokens, positions, lambda i: functools.partial(compute_attention, stores[i]))

    def move_slot(self, source: int, target: int, length: int) -> None:
        self.store[target, ..., :length, :] = self.store[source, ..., :length, :]
