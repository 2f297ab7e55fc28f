"""Resolves the config values that are `auto`."""

import dataclasses
from pathlib import Path

import torch

from negaposi_recipe.config.instantiation import resolve_component
from negaposi_recipe.config.schema import Config, resolve_data_version
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.models.backends import resolve_model_settings
from negaposi_recipe.objectives import resolve_kl
from negaposi_recipe.runs.migration import resolve_retuned_loss
from negaposi_recipe.utils.device import resolve_precision

FULL_FINETUNE_LR, LORA_LR = 3e-5, 3e-4


def resolve_defaults(config: Config, model_directory: Path, device: torch.device) -> Config:
    """Return `config` with `backend`, `max_seq_len`, `precision`, `optimizer.lr` and `lora.alpha` resolved."""
    lora, optimizer = config.lora, config.optimizer
    if optimizer.lr == "auto":
        optimizer = dataclasses.replace(optimizer, lr=LORA_LR if lora.rank else FULL_FINETUNE_LR)
    return dataclasses.replace(
        resolve_model_settings(config, model_directory),
        precision=resolve_precision(config.precision, device),
        data_version=resolve_data_version(config),
        optimizer=optimizer,
        lora=dataclasses.replace(lora, alpha=lora.alpha or 2 * lora.rank) if lora.rank else lora,
    )


def inherit_stored_choices(config: Config, stored: Config, automatic_precision: bool) -> Config:
    """Resolve `auto` to the choices of the `stored` run, which another machine or release might make differently."""
    keys = ["group_by_prefix", "backend", "data_version", *(["precision"] if automatic_precision else [])]
    changes = {key: getattr(stored, key) for key in keys if getattr(config, key) == "auto"}
    if config.lora.train_stop_token == "auto":
        changes["lora"] = dataclasses.replace(config.lora, train_stop_token=stored.lora.train_stop_token)
    loss = dataclasses.replace(config.loss, kl=stored.loss.kl) if config.loss.kl == "auto" else config.loss
    changes["loss"] = resolve_retuned_loss(loss, stored)
    return dataclasses.replace(config, **changes)


def resolve_data_defaults(config: Config, dataset: TripletDataset) -> Config:
    """Return `config` with `group_by_prefix` and `loss.kl` resolved."""
    is_grouped = not dataset.corpus.opendialkg_format  # the paper shuffles single turns
    loss, _ = resolve_component(config.loss, "loss")
    return dataclasses.replace(
        config,
        group_by_prefix=is_grouped if config.group_by_prefix == "auto" else config.group_by_prefix,
        loss=dataclasses.replace(config.loss, kl=resolve_kl(config.loss.kl, loss, dataset.examples)),
    )
