"""The interface between a model and training, generation and evaluation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from negaposi_recipe.batch import PackedBatch, PackedTree
from negaposi_recipe.ops.attention import AttentionFunction, compute_tree_attention
from negaposi_recipe.ops.head import Head, LossFunction
from negaposi_recipe.ops.terms import ExtraTerms, compute_terms


class Backbone(nn.Module):
    """A causal language model that runs on packed trees."""

    shares_prefixes = True  # if False, `compute_hidden` is unavailable and each root-to-leaf path is a padded row
    has_static_shapes = True  # tensor shapes depend only on the batch's shape, and padding has no effect
    # The layer count, key-value head count and head dimension, if all layers attend with these sizes.
    kv_shape: tuple[int, int, int] | None = None

    @property
    def blocks(self) -> nn.ModuleList:
        """The repeated layers: the units of adapters, sharding, checkpointing and compilation."""
        raise NotImplementedError

    @property
    def token_modules(self) -> tuple[Any, Any]:
        """The input embedding and the module with the LM head's weight. Their weights may be tied."""
        raise NotImplementedError

    @property
    def lm_head_weight(self) -> Tensor:
        """`[vocab_size, dim]`"""
        return self.token_modules[1].weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def list_text_modules(self) -> list[nn.Module]:
        """Return the modules that full fine-tuning trains."""
        return [self]

    def enable_activation_checkpointing(self) -> None:
        raise NotImplementedError

    def compile_blocks(self) -> None:
        """Use `torch.compile` for the blocks in training mode."""
        raise NotImplementedError

    def replace_lm_head(self, weight: Tensor) -> None:
        """Untie the LM head and give it the frozen `weight`."""
        raise NotImplementedError

    def compute_hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Callable[[int], AttentionFunction],
        rows: Tensor | None = None,
    ) -> Tensor:
        """Compute the input of the LM head.

        Args:
            tokens: `[nodes]`
            positions: `[nodes]`
            attention: Returns the attention function of a layer index.
            rows: `[rows]` node indices; None selects all.

        Returns:
            `[rows, dim]`
        """
        raise NotImplementedError

    def compute_tree_hidden(self, tree: PackedTree, rows: Tensor | None = None) -> Tensor:
        return self.compute_hidden(tree.tokens, tree.positions, bind_tree_attention(tree), rows)

    def apply_head(self, batch: PackedBatch, function: Callable[[Head], Tensor]) -> Tensor:
        """Return `function` of the head of `batch.rows`."""
        return function(Head(self.compute_tree_hidden(batch.tree, batch.rows), self.lm_head_weight))

    def forward(self, batch: PackedBatch, loss: LossFunction | None, extra: ExtraTerms | None = None) -> Any:
        """Return the differentiable summed loss and the detached vector of terms or, if `loss` is None, the `Head`.

        FSDP gathers the LM head's weight only inside this method.
        """
        if loss is None:
            return capture_head(functools.partial(self.apply_head, batch))
        terms = self.apply_head(batch, lambda head: compute_terms(head, batch, loss, extra or ExtraTerms()))
        return terms[0].clone(), terms.detach()


def bind_tree_attention(tree: PackedTree) -> Callable[[int], AttentionFunction]:
    return lambda _: functools.partial(compute_tree_attention, tree=tree)


def capture_head(apply_head: Callable[[Callable[[Head], Tensor]], Tensor]) -> Head:
    heads = []

    def record_head(head: Head) -> Tensor:
        heads.append(head)
        return head.hidden.new_zeros(1)

    apply_head(record_head)
    return heads[0]
