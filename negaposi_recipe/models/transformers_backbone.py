"""Any causal LM of transformers as a backbone.

The model runs through its own `forward`, so wrappers such as peft, DDP and autocast apply. Only its attention function
and the `forward` of its LM head are replaced. A model for which that is not exact runs unchanged on padded rows.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from negaposi_recipe.batch import PackedBatch, PackedTree
from negaposi_recipe.models.backbone import Backbone, bind_tree_attention
from negaposi_recipe.models.transformers_attention import use_custom_attention
from negaposi_recipe.ops.attention import AttentionFunction
from negaposi_recipe.ops.head import Head
from negaposi_recipe.utils.attributes import replace_attribute


class TransformersBackbone(Backbone):
    """Wraps `model`, which may have peft adapters. Call `select_model_mode` before use."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.text_config = model, model.config.get_text_config(decoder=True)
        self.auxiliary_weight = getattr(self.text_config, "router_aux_loss_coef", None) or 0.0
        self.has_static_shapes = not any("expert" in name for name, _ in model.named_parameters())
        if self.has_static_shapes:
            self.auxiliary_weight = 0.0

    @property
    def blocks(self) -> nn.ModuleList:
        lists = [module for module in self.model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
        return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))

    @property
    def token_modules(self) -> tuple[Any, Any]:
        return self.model.get_input_embeddings(), self.model.get_output_embeddings()

    def list_text_modules(self) -> list[nn.Module]:
        return [self.model.get_decoder(), *self.token_modules]

    def enable_activation_checkpointing(self) -> None:
        for block in self.blocks:
            # The recomputation runs in the backward pass, so it must select the attention function again.
            block.forward = functools.partial(self._run_checkpointed, block.forward)

    def _run_checkpointed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def run_block(*inputs: Any) -> Any:
            with self.select_attention():
                return forward(*inputs, **kwargs)

        return checkpoint(run_block, *args, use_reentrant=False) if self.training else forward(*args, **kwargs)

    def compile_blocks(self) -> None:
        def call_by_mode(eager: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return (compiled if self.training else eager)(*args, **kwargs)

        for block in self.blocks:
            block.forward = functools.partial(call_by_mode, block.forward, torch.compile(block.forward, dynamic=True))

    def replace_lm_head(self, weight: Tensor) -> None:
        self.token_modules[1].weight = nn.Parameter(weight, requires_grad=False)

    def select_attention(self) -> AbstractContextManager[None]:
        """Return a context in which the model's layers use the attention function of the backbone's mode."""
        return use_custom_attention(self.model) if self.shares_prefixes else nullcontext()

    def run_nodes(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Any,
        head: Callable[[Tensor], Tensor],
        call: Any = None,
        **options: Any,
    ) -> Any:
        """Run the model, or its wrapper `call`, on `[nodes]`. Its `logits` are `head` of the `[nodes, dim]` states."""
        with (
            use_custom_attention(self.model),
            replace_attribute(self.token_modules[1], "forward", lambda hidden: head(hidden[0])),
        ):
            return (call or self.model)(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                layer_attention=attention,
                **options,
            )

    def run_rows(self, tree: PackedTree, rows: Tensor, call: Any = None, **options: Any) -> Any:
        """Run the unchanged model on one padded row per segment. Its `logits` are `[1, rows, vocab_size]`."""
        layout = tree.layout
        mask = torch.arange(layout.max_key_count, device=rows.device) < layout.key_offsets.diff()[:, None]
        tokens = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, tree.tokens[layout.key_indices])
        segments = torch.searchsorted(layout.query_offsets.long(), rows, right=True) - 1
        with self.token_modules[1].register_forward_pre_hook(
            lambda _, inputs: inputs[0][segments, tree.positions[rows]][None]
        ):
            return (call or self.model)(input_ids=tokens, attention_mask=mask.long(), use_cache=False, **options)

    def compute_hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Callable[[int], AttentionFunction],
        rows: Tensor | None = None,
    ) -> Tensor:
        states: list[Tensor] = []  # some models cast their logits, so the states are not returned through them
        self.run_nodes(tokens, positions, attention, lambda hidden: states.append(hidden) or hidden[:1])  # type: ignore[func-returns-value]
        return states[0] if rows is None else states[0].index_select(0, rows)

    def apply_head(self, batch: PackedBatch, function: Callable[[Head], Tensor], call: Any = None) -> Tensor:
        """`call` is a wrapper of the model to run instead, such as DDP. An auxiliary loss is added to element 0."""
        tree, options = batch.tree, {"output_router_logits": True} if self.auxiliary_weight else {}

        def run_head(hidden: Tensor) -> Tensor:
            return function(Head(hidden.index_select(0, batch.rows), self.lm_head_weight))

        if self.shares_prefixes:
            output = self.run_nodes(tree.tokens, tree.positions, bind_tree_attention(tree), run_head, call, **options)
            terms = output.logits
        else:
            output = self.run_rows(tree, batch.rows, call, **options)
            terms = function(Head(output.logits[0], None))
        if self.auxiliary_weight and isinstance(getattr(output, "aux_loss", None), Tensor):
            # The auxiliary loss is a mean, and the terms are sums that the caller divides by the token count.
            auxiliary = self.auxiliary_weight * output.aux_loss * (batch.targets.posi.weight.sum() or len(batch.rows))
            terms = terms + nn.functional.pad(auxiliary[None], (0, len(terms) - 1))
        return terms
