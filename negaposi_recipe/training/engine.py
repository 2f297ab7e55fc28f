"""The model, its optimizer and the training step."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from negaposi_recipe.config.instantiation import instantiate_component
from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.flat_batch import FlatBatch
from negaposi_recipe.distributed import DistributedContext, gather_full_tensor, reshard_root, shard_like_parameter
from negaposi_recipe.generation.fallback import Generator, build_generator
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.loading import load_for_generation
from negaposi_recipe.models.lora import merge_adapters
from negaposi_recipe.objectives import TERM_NAMES, build_objective
from negaposi_recipe.training.acceleration import resolve_acceleration
from negaposi_recipe.training.executor import StepExecutor
from negaposi_recipe.training.model_setup import load_for_training
from negaposi_recipe.training.step_batch import Metrics, StepBatch, StepCollator, StepCounts, summarize_terms
from negaposi_recipe.utils.device import move_to_device, start_host_copy
from negaposi_recipe.utils.errors import UserError


class Engine:
    def __init__(
        self,
        config: Config,
        model_directory: Path,
        context: DistributedContext,
        total_steps: int,
        start_step: int = 0,
        end_of_turn: int | None = None,
    ) -> None:
        """`config` must be resolved by `resolve_defaults`."""
        self.config, self.model_directory, self.context = config, model_directory, context
        self.objective = build_objective(config.loss)
        self.sharded = config.parallel == "fsdp" and context.world_size > 1
        self.model = load_for_training(config, model_directory, context, self.sharded, end_of_turn).train()
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        use_fused = not config.optimizer.extra_arguments.get("foreach")  # torch rejects both together
        self.optimizer = instantiate_component(
            config.optimizer, "optimizer", list(self.parameters.values()), fused=use_fused
        )
        self.scheduler: Any = config.lr_scheduler and instantiate_component(
            config.lr_scheduler, "lr_scheduler", self.optimizer, num_training_steps=total_steps
        )
        batch_format, cuda_graphs, should_compile = resolve_acceleration(
            config, self.model, self.objective, self.sharded, total_steps - start_step
        )
        if should_compile:
            torch._dynamo.config.suppress_errors = True  # without a working compiler, run eagerly
            self.model.compile_blocks()
        self.collate = StepCollator(
            batch_format,
            config.tokens_per_pass,
            config.gradient_accumulation_steps,
            cuda_graphs,
            self.objective.select_groups,
        )
        self.collate_validation = dataclasses.replace(self.collate, accumulation_steps=1, padded=False)
        self.executor = StepExecutor(
            self.model,
            self.objective,
            load_for_training(config, model_directory, context, self.sharded).requires_grad_(False)
            if self.objective.uses_reference and not config.lora.rank
            else self.model,
            self.optimizer,
            context,
            bf16=config.precision == "bf16",
            max_grad_norm=config.clip_grad_norm,
            sharded=self.sharded,
            cuda_graphs=cuda_graphs,
        )
        self._generator: Generator | None = None

    def train_step(self, batch: StepBatch, step: int) -> Callable[[], Metrics]:
        """Start one optimizer update, and return a function that waits for its metrics.

        `step` counts from 1 and seeds dropout, so resuming needs no RNG state.
        """
        microbatches, counts = self._synchronize_batch(batch)
        seed, lr = (
            Random(f"{self.config.seed} {step} {self.context.rank}").getrandbits(63),
            float(self.optimizer.param_groups[0]["lr"]),
        )
        wait_for_outputs = start_host_copy(self.executor.run_step(microbatches, counts, seed))
        if self.scheduler:
            self.scheduler.step()

        def wait_for_metrics() -> Metrics:
            *sums, norm = wait_for_outputs()
            if not math.isfinite(sums[0] + norm):
                raise _make_divergence_error(f"The loss or its gradient is not finite at step {step}")
            return summarize_terms(sums, counts) | {"grad_norm": norm, "lr": lr, "tokens": counts.nodes}

        return wait_for_metrics

    @torch.no_grad()
    def compute_validation_metrics(
        self, batch: StepBatch, compute_more: Callable[[Backbone], Metrics] = lambda _: {}
    ) -> Metrics:
        microbatches, counts = self._synchronize_batch(batch)
        terms = torch.zeros(len(TERM_NAMES), device=self.context.device)
        self.executor.set_denominators(counts)
        with self._use_eval_mode():
            with torch.autocast(terms.device.type, torch.bfloat16, enabled=self.config.precision == "bf16"):
                more = compute_more(self.model)
            for spec, buffer in microbatches:
                terms += self.executor.compute_loss(spec, move_to_device(torch.from_numpy(buffer), terms.device))[1]
        reshard_root(self.model)
        return summarize_terms(self.context.all_reduce_sum(terms).tolist(), counts, validation=True) | more

    def _synchronize_batch(self, batch: StepBatch) -> tuple[list[FlatBatch], StepCounts]:
        """Sum the counts over ranks. Every rank runs at least one microbatch, and under FSDP the same number."""
        lengths, counts = zip(*self.context.all_gather((len(batch.microbatches), batch.counts)), strict=True)
        filler_count = (max(1, *lengths) if self.sharded else 1) - len(batch.microbatches)
        fillers = [self.collate.build_filler() for _ in range(filler_count)]
        return batch.microbatches + fillers, StepCounts(*map(sum, zip(*counts, strict=True)))

    @contextmanager
    def _use_eval_mode(self) -> Iterator[None]:
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()

    @contextmanager
    def open_generator(self) -> Iterator[Generator]:
        """Yield a generator on the live weights or, under FSDP, on a copy gathered on the device."""
        config, device = self.config, self.context.device
        if self.sharded:
            weights = {name: gather_full_tensor(tensor, device) for name, tensor in self.model.state_dict().items()}
            weights = (
                merge_adapters(self.model, weights, config.lora, config.eval.precision) if config.lora.rank else weights
            )
            yield build_generator(load_for_generation(config, self.model_directory, device, weights), cuda_graphs=False)
            return
        bf16 = config.eval.precision == "bf16" or self.model.lm_head_weight.dtype == torch.bfloat16
        cuda_graphs = bool(config.cuda_graphs) and not config.lora.quantize
        generator = self._generator = self._generator or build_generator(self.model, cuda_graphs, center_logits=bf16)
        # A graph must cast the weights itself, because they change between calls.
        with (
            self._use_eval_mode(),
            torch.autocast(device.type, torch.bfloat16, bf16, not (cuda_graphs and device.type == "cuda")),
        ):
            yield generator

    def _gather_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Gather each tensor on the main process's CPU. This is a collective call; other ranks get an empty dict."""
        gathered = ((name, gather_full_tensor(tensor)) for name, tensor in tensors.items())
        return {name: tensor for name, tensor in gathered if self.context.is_main_process}

    def gather_weights(self) -> dict[str, Tensor]:
        return self._gather_tensors(self.model.state_dict())

    def gather_trainable_weights(self) -> dict[str, Tensor]:
        weights = self._gather_tensors(self.parameters)
        if not all(math.isfinite(tensor.sum()) for tensor in weights.values()):
            raise _make_divergence_error("The weights are not finite")
        return weights

    def state_dict(self) -> dict[str, Any]:
        """Return unsharded tensors by parameter name, which any number of processes can load."""
        return {
            "weights": self.gather_trainable_weights(),
            "optimizer": {
                name: self._gather_tensors(self.optimizer.state.get(p, {})) for name, p in self.parameters.items()
            },
            "param_groups": self.optimizer.state_dict()["param_groups"],  # schedulers change these
            "scheduler": self.scheduler and self.scheduler.state_dict(),
        }

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(shard_like_parameter(weights[name], parameter))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state["weights"])
        optimizer_state = {
            index: {key: shard_like_parameter(value, parameter) for key, value in state["optimizer"][name].items()}
            for index, (name, parameter) in enumerate(self.parameters.items())
        }
        self.optimizer.load_state_dict({"state": optimizer_state, "param_groups": state["param_groups"]})
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])


def _make_divergence_error(problem: str) -> UserError:
    return UserError(f"{problem}. Earlier checkpoints are intact. Start a new run with a lower optimizer.lr.")
