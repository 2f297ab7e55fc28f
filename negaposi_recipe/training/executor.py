"""Runs the forward pass, backward pass and optimizer update of a step, eagerly or as CUDA graphs.

A step of one microbatch on one device is a single graph. Otherwise each microbatch is a graph that accumulates into
one flat gradient buffer, which data-parallel ranks then all-reduce, and the update runs eagerly.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from negaposi_recipe.data.flat_batch import FlatBatch, unflatten_batch
from negaposi_recipe.distributed import DistributedContext, gather_full_tensor
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.reference import compute_reference_head
from negaposi_recipe.objectives import TERM_NAMES, Objective
from negaposi_recipe.ops.cuda_graphs import GraphCache
from negaposi_recipe.training.step_batch import StepCounts
from negaposi_recipe.utils.device import seed_device

GRADIENT_TOLERANCE = 0.05  # relative; atomic additions make two eager bf16 runs differ too
_SAMPLES_PER_PARAMETER = 4096


class StepExecutor:
    def __init__(
        self,
        model: Backbone,
        objective: Objective,
        reference: Backbone,
        optimizer: torch.optim.Optimizer,
        context: DistributedContext,
        *,
        bf16: bool,
        max_grad_norm: float | None,
        sharded: bool,
        cuda_graphs: bool,
    ) -> None:
        """`reference` is a frozen copy of `model` or, under LoRA, `model` itself."""
        self.model, self.objective, self.optimizer, self.context = model, objective, optimizer, context
        self._compute_reference = functools.partial(compute_reference_head, reference)
        self.bf16, self.max_grad_norm, self.sharded = bf16, max_grad_norm or math.inf, sharded
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.graphs = GraphCache(context.device, cuda_graphs)
        self.graph_error: float | None = None  # the relative error of the first replayed gradient
        self._has_fused_adam = (
            type(optimizer) in (torch.optim.AdamW, torch.optim.Adam)
            and bool(optimizer.defaults["fused"])
            and not sharded
        )
        self._captures_update = self.graphs.enabled and self._has_fused_adam and context.world_size == 1
        self._captured_hyperparameters: dict[str, Any] | None = None
        self._flat_gradient: Tensor | None = None
        # Graphs read these from the device.
        self._loss_scale, self._group_scale, self._lr = (torch.ones((), device=context.device) for _ in range(3))

    def run_step(self, microbatches: Sequence[FlatBatch], counts: StepCounts, seed: int) -> Tensor:
        """Apply one update, without waiting for the device.

        Args:
            microbatches: This rank's inputs.
            counts: Those of all ranks.
            seed: Seeds dropout.

        Returns:
            On the device, the `Terms` summed over ranks, followed by the gradient norm before clipping.
        """
        self.set_denominators(counts)
        try:
            outputs = self._run_microbatches(microbatches, seed)
        except torch.OutOfMemoryError:
            if not self.graphs.enabled:
                raise
            outputs = None
        if outputs is None:  # the graphs' memory pool is unavailable to eager code
            self.graphs.disable("they need too much memory")
            outputs = self._run_microbatches(microbatches, seed)
        if len(outputs) > len(TERM_NAMES):  # the update was part of the graph
            return outputs
        if self._flat_gradient is not None:
            self.context.all_reduce_sum(self._flat_gradient)
        return torch.cat([self.context.all_reduce_sum(outputs), self._update_parameters()[None].to(outputs)])

    def set_denominators(self, counts: StepCounts) -> None:
        world_size = self.context.world_size if self.sharded else 1  # FSDP averages gradients
        self._loss_scale.fill_(world_size / (counts.reply_tokens or 1))
        self._group_scale.fill_(self.objective.get_group_scale(counts.reply_tokens, counts.pairs))

    def compute_loss(self, spec: Hashable, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the `Terms` vector of a flat batch whose `buffer` is on the device."""
        with torch.autocast(self.context.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            batch = unflatten_batch(spec, buffer)
            extra = self.objective.build_extra_terms(batch, self._compute_reference, self._group_scale)
            return self.model(batch, self.objective.loss, extra)

    def accumulate_gradients(self, spec: Hashable, buffer: Tensor) -> Tensor:
        loss, terms = self.compute_loss(spec, buffer)
        (loss * self._loss_scale).backward()
        return terms

    def _run_microbatches(self, microbatches: Sequence[FlatBatch], seed: int) -> Tensor:
        if self.graphs.enabled and self.graph_error is None and microbatches:
            self._verify_graphs(microbatches[0], seed)
        seed_device(self.context.device, seed)
        if self._can_capture_update(len(microbatches)):
            self._lr.fill_(self.optimizer.param_groups[0]["lr"])
            return self._run_graph(self.graphs, self._run_whole_step, microbatches[0])
        self._reset_gradients(persistent=self.graphs.enabled or (self.context.world_size > 1 and not self.sharded))
        terms = torch.zeros(len(TERM_NAMES), device=self.context.device)
        for microbatch in microbatches:
            terms += self._run_graph(self.graphs, self.accumulate_gradients, microbatch)
        return terms

    def _run_graph(
        self, graphs: GraphCache, function: Callable[[Hashable, Tensor], Tensor], batch: FlatBatch
    ) -> Tensor:
        return graphs.run(batch.spec, functools.partial(function, batch.spec), torch.from_numpy(batch.buffer))

    def _can_capture_update(self, microbatch_count: int) -> bool:
        """The result is never True after it was False: the two kinds of graph would each hold the gradients."""
        if self._captures_update:
            hyperparameters = {k: v for k, v in self.optimizer.param_groups[0].items() if k not in ("params", "lr")}
            self._captured_hyperparameters = self._captured_hyperparameters or hyperparameters
            if microbatch_count != 1 or hyperparameters != self._captured_hyperparameters or not self.graphs.enabled:
                self._captures_update = False
                self.graphs.clear()
        return self._captures_update

    def _run_whole_step(self, spec: Hashable, buffer: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        terms, (group,) = self.accumulate_gradients(spec, buffer), self.optimizer.param_groups
        host_values = {key: group[key] for key in ("lr", "capturable")}  # schedulers and checkpoints keep these
        group.update(lr=self._lr, capturable=torch.cuda.is_current_stream_capturing())
        try:
            return torch.cat([terms, self._update_parameters()[None]])
        finally:
            group.update(host_values)

    def _reset_gradients(self, persistent: bool) -> None:
        if not persistent:
            self._flat_gradient = None
            self.optimizer.zero_grad()
        elif self._flat_gradient is not None:
            self._flat_gradient.zero_()
        else:
            sizes = [parameter.numel() for parameter in self.parameters]
            self._flat_gradient = self.parameters[0].new_zeros(sum(sizes))
            for parameter, gradient in zip(self.parameters, self._flat_gradient.split(sizes), strict=True):
                parameter.grad = gradient.view_as(parameter)

    def _update_parameters(self) -> Tensor:
        """Clip the gradients and step the optimizer. Return the norm before clipping."""
        if self._has_fused_adam:  # the kernel divides by `grad_scale`, which saves a pass over the gradients
            norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
            self.optimizer.grad_scale = ((norm + 1e-6) / self.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        else:
            norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        self.optimizer.step()
        if self._flat_gradient is None:
            self.optimizer.zero_grad()
        return gather_full_tensor(norm) if self.sharded else norm

    def _verify_graphs(self, microbatch: FlatBatch, seed: int) -> None:
        """Disable graphs unless a replayed gradient matches the eager gradient of `microbatch`."""
        graphs, samples = GraphCache(self.context.device, enabled=True), []
        for _ in ("eager", "replayed"):
            seed_device(self.context.device, seed)
            samples.append(self._run_graph(graphs, self._sample_gradient, microbatch))
        self.graph_error = ((samples[1] - samples[0]).norm() / samples[0].norm().clamp(min=1e-30)).item()
        if not graphs.enabled:  # the capture failed, which was logged
            self.graphs.enabled = False
        elif not self.graph_error <= GRADIENT_TOLERANCE:
            self.graphs.disable(f"the replayed gradient differs from the eager one by {self.graph_error:.1%}")

    def _sample_gradient(self, spec: Hashable, buffer: Tensor) -> Tensor:
        """Return evenly spaced elements of every parameter's gradient, which avoids keeping two full gradients."""
        self.optimizer.zero_grad()
        self.accumulate_gradients(spec, buffer)
        gradients = [parameter.grad.flatten() for parameter in self.parameters if parameter.grad is not None]
        self.optimizer.zero_grad()
        return torch.cat([gradient[:: len(gradient) // _SAMPLES_PER_PARAMETER | 1] for gradient in gradients])
