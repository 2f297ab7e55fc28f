"""Prepares a loaded model for training: dtypes, adapters, and placement on the device."""

from pathlib import Path

import torch

from negaposi_recipe.config.schema import Config, LoraConfig
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.loading import cast_parameters, load_model
from negaposi_recipe.models.lora import add_adapters, quantize_block
from negaposi_recipe.models.probe import select_model_mode
from negaposi_recipe.models.stop_token import add_token_update, is_token_untrained
from negaposi_recipe.utils.logging import log_info


def load_for_training(
    config: Config, model_directory: Path, context: DistributedContext, sharded: bool, end_of_turn: int | None = None
) -> Backbone:
    """Load the model onto the device. Under LoRA, the row of the token `end_of_turn` is trained if it needs to be."""
    model, lora = load_model(config, model_directory).requires_grad_(False), config.lora
    # Trained weights stay in fp32: in bf16, most of an update would be rounded away.
    dtype = torch.bfloat16 if lora.rank and config.precision == "bf16" else torch.float32
    if sharded or lora.quantize:  # probe on the CPU, because the plain model is never whole on the device
        select_model_mode(model, config.max_seq_len)
    torch.manual_seed(config.seed)
    if lora.rank:
        add_adapters(model, lora)
    else:
        for module in model.list_text_modules():
            module.requires_grad_()
    # Convert block by block, so that a large model is never fully in fp32 before it is quantized or sharded.
    for block in model.blocks:
        cast_parameters(block, dtype, skipped={p for p in block.parameters() if lora.rank and p.requires_grad})
        if lora.quantize:
            quantize_block(block, context.device, context.world_size if sharded else 1)
        context.shard_module(block) if sharded else block.to(context.device)
    cast_parameters(model, dtype, skipped=set(model.blocks.parameters()))
    if not sharded:
        model.to(context.device)
        if not lora.quantize:
            with torch.autocast(context.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                select_model_mode(model, config.max_seq_len)
    if lora.rank and end_of_turn is not None and _should_train_token(lora, model, end_of_turn):
        log_info(f"Also training the embedding of the end-of-turn token {end_of_turn}.")
        add_token_update(model, end_of_turn)
    if sharded:
        context.shard_module(model)
    if config.enable_activation_checkpointing:
        model.enable_activation_checkpointing()
    return model


def _should_train_token(lora: LoraConfig, model: Backbone, token: int) -> bool:
    return (
        is_token_untrained(model.lm_head_weight, token)
        if lora.train_stop_token == "auto"
        else bool(lora.train_stop_token)
    )
