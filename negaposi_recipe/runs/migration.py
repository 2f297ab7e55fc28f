"""Converts stored runs and checkpoints to the current format, in memory. Only this module knows older formats."""

import dataclasses
from pathlib import Path
from typing import Any

from negaposi_recipe.config.fields import flatten_keys
from negaposi_recipe.config.loader import read_config_layer
from negaposi_recipe.config.schema import Config, LossConfig
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import log_info

FORMAT_VERSION = 2
# Format 1 to format 2.
_RUN_KEYS = {
    "version": "package_version",
    "training": "is_training",
    "facts": "fingerprints",
    "chose_precision": "automatic_precision",
    "opendialkg": "opendialkg_format",
    "division": "split_digest",
    "exported": "exported_step",
    "progress": "trainer_state",
    "generated": "generation_digests",
    "sampled": "sampled_step",
    "scores_of": "source_run",
}
_CHECKPOINT_KEYS = {"progress": "trainer_state", "groups": "param_groups", "mined": "mined_negatives"}
# Keys that older configs lack, with the value that reproduces the older behavior.
_CONFIG_VALUES = {
    "group_by_prefix": "false",
    "backend": "torchtune",
    "data_version": "1",
    "lora.train_stop_token": "false",
    "loss.kl": "0",
}
# The loss settings in which `suppress` and `faithful` differ from their format-1 release: (old value, current value).
_RETUNED_LOSS_VALUES: dict[str, tuple[Any, Any]] = {
    "_component_": ("negaposi_recipe.loss.NegaPosiLoss", "negaposi_recipe.group_loss.DivergenceContrastLoss"),
    "nega": (64, 20),
}
_TRAINER_STATE_KEYS = {"since_best": "validations_since_best", "examples": "example_count", "notes": "note_counts"}


def migrate_run_state(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the contents of the `run.json` at `path` in the current format, without `format_version`."""
    if _pop_format_version(stored, path) == 1:
        scored = stored.pop("scored", {})
        stored = _rename_keys(stored, _RUN_KEYS) | {
            "scored_step": scored.get("step"),
            "scored_splits": scored.get("splits", []),
        }
        stored["trainer_state"] = _rename_keys(stored.get("trainer_state", {}), _TRAINER_STATE_KEYS)
    return stored


def migrate_checkpoint(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the contents of the checkpoint at `path` in the current format, without `format_version`."""
    if _pop_format_version(stored, path) == 1:
        stored = _rename_keys(stored, _CHECKPOINT_KEYS)
        stored["trainer_state"] = _rename_keys(stored.get("trainer_state", {}), _TRAINER_STATE_KEYS)
    return stored


def get_config_overrides(path: Path) -> list[str]:
    """Return the `key=value` overrides that make the stored config at `path` behave as in its release."""
    stored_keys = flatten_keys(read_config_layer(path))
    return [f"{key}={value}" for key, value in _CONFIG_VALUES.items() if key not in stored_keys]


def resolve_retuned_loss(loss: LossConfig, stored: Config) -> LossConfig:
    """Return the loss of a format-1 run if `loss` differs from it only by a retuned default, and `loss` otherwise."""
    is_retuned = stored.data_version == 1 and any(
        getattr(stored.loss, key) == old and loss == dataclasses.replace(stored.loss, **{key: current})
        for key, (old, current) in _RETUNED_LOSS_VALUES.items()
    )
    if is_retuned:
        log_info("This run keeps the loss that it started with. Use another output_dir for the current default.")
    return stored.loss if is_retuned else loss


def _pop_format_version(stored: dict[str, Any], path: Path) -> int:
    if (version := stored.pop("format_version", None)) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade negaposi-recipe."
        )
    return version


def _rename_keys(values: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    return {new_names.get(key, key): value for key, value in values.items()}
