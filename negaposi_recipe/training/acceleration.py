"""Resolves `cuda_graphs`, `compile` and `dataloader_workers`, which affect speed only."""

import os
import sys
from typing import NamedTuple

import torch

from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.prefix_tree import BatchFormat, get_batch_format
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.objectives import Objective
from negaposi_recipe.utils.logging import log_info

# Compilation pays off above this product of remaining steps, examples per process and parameters.
_MIN_COMPILE_WORK = 2e13
_MAX_WORKER_COUNT = 6


class Acceleration(NamedTuple):
    batch_format: BatchFormat
    cuda_graphs: bool
    compile: bool


def resolve_acceleration(
    config: Config, model: Backbone, objective: Objective, sharded: bool, step_count: int
) -> Acceleration:
    """Select the kernels for `step_count` more steps of `model`."""
    dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
    batch_format = get_batch_format(model, dtype)
    flash_attention = batch_format.flash_attention
    # Bucketed attention has too many shapes for graphs, and FSDP and NF4 allocate and synchronize as they run.
    obstacles = {
        "FlashAttention, which needs bf16 on a recent GPU": not flash_attention,
        "the built-in loss": not objective.has_static_shapes,
        "a model without routed experts": not model.has_static_shapes,
        "parallel=ddp": sharded,
        "lora.quantize=false": config.lora.quantize,
        "enable_activation_checkpointing=false": config.enable_activation_checkpointing,
    }
    unmet = [requirement for requirement, is_unmet in obstacles.items() if is_unmet]
    if config.cuda_graphs is True and unmet:
        log_info(f"Training without CUDA graphs: they require {' and '.join(unmet)}.")
    if config.compile is True and not flash_attention:
        log_info(f"Training without torch.compile: it requires {unmet[0]}.")
    work = (
        step_count * config.batch_size * config.gradient_accumulation_steps * sum(p.numel() for p in model.parameters())
    )
    should_compile = not unmet and work >= _MIN_COMPILE_WORK if config.compile == "auto" else bool(config.compile)
    return Acceleration(batch_format, bool(config.cuda_graphs) and not unmet, should_compile and flash_attention)


def resolve_worker_count(config: Config, device: torch.device) -> int:
    """`auto` uses no workers for a user's own dataset or corruption, which may use CUDA or keep state."""
    if sys.platform != "linux":
        return 0
    if not isinstance(config.dataloader_workers, str):
        return config.dataloader_workers
    is_built_in = config.dataset._component_.startswith("negaposi_recipe.") and "." not in str(
        config.dataset.corruption
    )
    core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(_MAX_WORKER_COUNT, core_count - 1)) if device.type == "cuda" and is_built_in else 0
