"""Selects the backend of a model directory. This module does not import torchtune."""

import dataclasses
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
lazy from transformers import AutoConfig

from negaposi_recipe.config.schema import Config
from negaposi_recipe.models.hub import list_weight_files
from negaposi_recipe.utils.errors import UserError, get_first_line
from negaposi_recipe.utils.filesystem import read_json

DEFAULT_MAX_SEQ_LEN = 4096
_LLAMA_LIKE = {"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,), "partial_rotary_factor": (1,)}
# The families on torchtune's modules, with the allowed values of each setting that config.json may contain.
TORCHTUNE_FAMILIES: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
        "tie_word_embeddings": (True,),
    },
    "llama": {**_LLAMA_LIKE, "rope_type": ("default", "llama3")},
    "mistral": {**_LLAMA_LIKE, "rope_type": ("default",)},
    "qwen2": {**_LLAMA_LIKE, "rope_type": ("default",)},
}


def read_model_config(directory: Path) -> Any:
    """Return transformers' config for `directory`, with defaults and legacy keys resolved."""
    read_json(directory / "config.json")  # reports a syntax error with its line
    try:
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise their own exception types
        raise UserError(
            f"{directory / 'config.json'}: transformers cannot load it: {' '.join(str(error).split())[:300]}"
        ) from None


def find_torchtune_obstacle(directory: Path) -> str | None:
    """Return the setting of the model that torchtune's modules cannot reproduce exactly, if any."""
    config = read_model_config(directory)
    if config.model_type not in TORCHTUNE_FAMILIES:
        return f"model_type={config.model_type!r}"
    settings = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    allowed = TORCHTUNE_FAMILIES[config.model_type] | {
        "quantization_config": (),
        "head_dim": (config.hidden_size // config.num_attention_heads,),
    }
    return next(
        (f"{key}={settings[key]!r}" for key, values in allowed.items() if settings.get(key) not in (None, *values)),
        None,
    )


def _has_stale_tie(directory: Path) -> bool:
    """Return whether config.json ties the LM head although a different one is stored, which transformers then uses."""
    if not read_model_config(directory).tie_word_embeddings:
        return False
    names = "lm_head.weight", "wte.weight", "embed_tokens.weight"
    files = filter(Path.exists, list_weight_files(directory))
    weights = [tensor for path in files for name, tensor in read_weight_file(path).items() if name.endswith(names)]
    return len(weights) == 2 and not torch.equal(*weights)


def read_weight_file(path: Path) -> dict[str, Tensor]:
    """Memory-map a safetensors or PyTorch file, without running pickled code."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is corrupt or is not a weight file ({get_first_line(error)}).") from None


def resolve_backend(config: Config, directory: Path) -> str:
    """Resolve `backend`. `auto` is torchtune if that is exact, or if the config names its own `model` component."""
    if not config.model._component_.startswith("negaposi_recipe."):
        if config.backend == "transformers":
            raise UserError("backend=transformers does not use the model component. Remove one of them.")
        return "torchtune"
    if config.backend == "transformers":
        return "transformers"
    obstacle = find_torchtune_obstacle(directory) or (
        _has_stale_tie(directory) and "a tied LM head with its own weights"
    )
    if obstacle and config.backend == "torchtune":
        raise UserError(f"backend=torchtune cannot reproduce this model, which has {obstacle}. Use backend=auto.")
    return "transformers" if obstacle else "torchtune"


def resolve_max_seq_len(directory: Path, setting: int | str = "auto", backend: str = "torchtune") -> int:
    """Resolve the `max_seq_len` setting and check it against the model's context length."""
    if backend == "transformers":
        config = read_model_config(directory).get_text_config(decoder=True)
        limits = {"max_position_embeddings": getattr(config, "max_position_embeddings", None)}
    else:
        config = read_json(directory / "config.json")
        limits = {key: config.get(key) for key in ("n_positions", "max_position_embeddings")}
        if config.get("use_sliding_window", True):  # up to the window size, sliding attention equals full attention
            limits["sliding_window"] = config.get(
                "sliding_window", 4096 if config.get("model_type") == "mistral" else None
            )
    limit, key = min(((value, key) for key, value in limits.items() if value and value > 0), default=(None, ""))
    if isinstance(setting, str):
        return min(limit or DEFAULT_MAX_SEQ_LEN, DEFAULT_MAX_SEQ_LEN)
    if limit and setting > limit:
        alternative = ", or set backend=transformers" if key == "sliding_window" else ""
        raise UserError(f"max_seq_len is {setting}, but this model's {key} is {limit}. Lower max_seq_len{alternative}.")
    return setting


def resolve_model_settings(config: Config, directory: Path) -> Config:
    """Return `config` with `backend` and `max_seq_len` resolved for the model in `directory`."""
    backend = resolve_backend(config, directory)
    return dataclasses.replace(
        config, backend=backend, max_seq_len=resolve_max_seq_len(directory, config.max_seq_len, backend)
    )
