"""Checks that a run resumes with the settings and inputs that produced its weights."""

from dataclasses import asdict
from typing import Any

from negaposi_recipe.config.fields import convert_to_dict, flatten_keys
from negaposi_recipe.config.schema import Config
from negaposi_recipe.runs.state import Fingerprints
from negaposi_recipe.utils.errors import UserError

_FINGERPRINT_DESCRIPTIONS = {
    "data": "the training data (dataset.source, or its corruption and tokenization)",
    "validation_data": "the validation data",
    "checker": "what mining.checker marks (its code, or spacy_model)",
    "base_model": "the weights of base_model",
    "total_batch": "the total batch (batch_size x gradient_accumulation_steps x processes)",
    "schedule_steps": "the length of the run (epochs, max_steps), to which lr_scheduler is tied",
}


def get_weight_settings(config: Config) -> dict[str, Any]:
    """Return the settings that affect the weights at a given step, by dotted key."""
    settings = convert_to_dict(config, only_affecting_weights=True)
    if config.validation.selects_weights:
        settings["validation"] = convert_to_dict(config.validation)
    if config.mining.samples:  # mining generates in this precision
        settings["eval.precision"] = config.eval.precision
    return flatten_keys(settings)


def check_settings_match(config: Config, stored: Config) -> None:
    """Raise `UserError` for the most specific difference; a changed component also adds and removes keys."""
    new, old = flatten_keys(convert_to_dict(config)), flatten_keys(convert_to_dict(stored))
    new_keys, old_keys = get_weight_settings(config).keys(), get_weight_settings(stored).keys()
    changed = sorted(key for key in new_keys & old_keys if new[key] != old[key])
    added_or_removed = sorted(key for key in new_keys ^ old_keys if not key.startswith("validation"))
    selection_changed = [key for key in ("validation.patience", "validation.keep_best") if new[key] != old[key]]
    keys = changed or added_or_removed or selection_changed
    _raise_on_differences(config.output_dir, [f"{key} (was {old.get(key)}, now {new.get(key)})" for key in keys])


def check_fingerprints_match(output_dir: str, fingerprints: Fingerprints, stored: Fingerprints) -> None:
    new, old = asdict(fingerprints), asdict(stored)
    differences = [
        description + (f" (was {old[key]}, now {new[key]})" if isinstance(new[key], int) else "")
        for key, description in _FINGERPRINT_DESCRIPTIONS.items()
        if new[key] != old[key]
    ]
    _raise_on_differences(output_dir, differences)


def _raise_on_differences(output_dir: str, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"Cannot resume output_dir={output_dir}: the stored run differs in {'; '.join(differences)}.\n"
            f"Revert the change, resume with --config {output_dir}/config.yaml, or choose another output_dir."
        )
