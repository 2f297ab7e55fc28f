"""Rejects invalid combinations of settings and data before training starts."""

import math
from pathlib import Path

from negaposi_recipe.config.instantiation import resolve_component
from negaposi_recipe.config.schema import COMPONENT_KEYS, Config
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.models.backends import read_model_config
from negaposi_recipe.objectives import Objective
from negaposi_recipe.utils.errors import UserError


def check_settings(config: Config, world_size: int) -> None:
    for key in COMPONENT_KEYS:
        if component := getattr(config, key):
            resolve_component(component, key)
    # The checkpointer also loads the exported model, so its paths cannot be fixed.
    for key in sorted(
        config.checkpointer.extra_arguments.keys() & {"checkpoint_dir", "checkpoint_files", "output_dir"}
    ):
        raise UserError(f"Remove checkpointer.{key}: it is derived from base_model and output_dir.")
    if config.lora.quantize and not config.lora.rank:
        raise UserError("lora.quantize=true freezes the model and requires adapters. Set lora.rank=8.")
    if config.parallel == "fsdp" and world_size > 1 and config.optimizer._component_.startswith("torchao."):
        raise UserError("parallel=fsdp cannot resume the state of torchao's optimizers. Use parallel=ddp or AdamW.")


def check_data(config: Config, dataset: TripletDataset, objective: Objective) -> None:
    has_rejected = any(example.rejected for example in dataset.examples)
    if (
        objective.requirements.reinforces_errors
        and not config.teach_rejected
        and (has_rejected or config.mining.samples)
    ):
        errors = "your rejected replies" if has_rejected else "its own mistakes"
        raise UserError(
            f"loss.error={config.loss.error} would teach the model {errors}: the decoy term makes them more likely.\n"
            "Use --config suppress, or add loss.error=0 loss.kept=0, to make them less likely; or teach_rejected=true."
        )
    can_add_negatives = config.dataset.corruption or config.mining.samples
    if (
        objective.group_loss
        and objective.group_loss.needs_pairs
        and not config.loss.nega
        and not any(example.response and (example.rejected or can_add_negatives) for example in dataset.examples)
    ):
        raise UserError(
            f"{config.loss._component_} needs records with both a good and a bad reply, and the training split has "
            "none. `suppress`, with loss.nega > 0, takes either alone."
        )
    if config.validation.selects_weights and not dataset.get_validation_dataset():
        raise UserError("validation.patience and validation.keep_best require validation data. Add a valid file.")


def check_vocabulary(tokenizer: ChatTokenizer, model_directory: Path) -> None:
    vocab_size = getattr(read_model_config(model_directory).get_text_config(decoder=True), "vocab_size", math.inf)
    if (max_token := tokenizer.get_max_token()) >= vocab_size:
        raise UserError(
            f"The tokenizer of base_model produces ids up to {max_token}, "
            f"but the model has only {vocab_size} embeddings. "
            "Call resize_token_embeddings on it and save it, or use the tokenizer that it was trained with."
        )
