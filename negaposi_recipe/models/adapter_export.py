"""Writes adapters in peft's format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torchtune.models import convert_weights

from negaposi_recipe.config.schema import Config
from negaposi_recipe.models import gpt2
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.backends import TORCHTUNE_FAMILIES, read_model_config
from negaposi_recipe.models.lora import uses_conv1d
from negaposi_recipe.models.stop_token import merge_token_updates
from negaposi_recipe.utils.filesystem import atomic_write, write_json


def export_adapter(
    config: Config,
    model: Backbone,
    weights: dict[str, Tensor],
    base_directory: Path,
    save_tokenizer: Callable[[Path], None],
    directory: Path,
) -> None:
    """Write the adapters in `weights`, the state dict of `model`. A user's torchtune builder has no peft names."""
    rank, alpha, model_config = config.lora.rank, config.lora.alpha, read_model_config(base_directory)
    assert rank and alpha
    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha}
    adapters, embeddings = (
        {name: weight for name, weight in weights.items() if ".lora_" in name},
        merge_token_updates(weights),
    )
    if config.backend == "transformers":
        converted = {f"base_model.{name.replace('.default.', '.')}": weight for name, weight in adapters.items()}
        embeddings = {name.removeprefix("model."): weight for name, weight in embeddings.items()}
        settings["fan_in_fan_out"] = uses_conv1d(model)
    elif model_config.model_type == "gpt2":
        converted, embeddings = _convert_gpt2_adapter(adapters), gpt2.convert_tune_to_hf(embeddings)
        settings.update(fan_in_fan_out=True, rank_pattern={"c_attn": 3 * rank}, alpha_pattern={"c_attn": 3 * alpha})
    elif model_config.model_type in TORCHTUNE_FAMILIES:
        # torchtune permutes the rows of q and k for Llama's RoPE. Qwen2 keeps transformers' order, and the
        # permutation is the identity for head_dim=2.
        head_dim = (
            2 if model_config.model_type == "qwen2" else model_config.hidden_size // model_config.num_attention_heads
        )
        heads = (len(adapters[f"layers.0.attn.{part}_proj.lora_b.weight"]) // head_dim for part in "qk")
        converted = convert_weights.tune_to_peft_adapter_weights(adapters, *heads, head_dim=head_dim)
        embeddings = convert_weights.tune_to_hf(embeddings)
    else:
        return
    paths = [name.removeprefix("base_model.model.").rsplit(".", 2)[0] for name in converted]
    settings["target_modules"] = sorted(
        {path if config.backend == "transformers" else path.split(".")[-1] for path in paths}
    )
    converted |= {f"base_model.model.{name}": weight for name, weight in embeddings.items()}  # peft loads these whole
    with atomic_write(directory) as temporary_path:
        write_json(temporary_path / "adapter_config.json", settings | {"base_model_name_or_path": config.base_model})
        save_file(
            {name: weight.contiguous() for name, weight in converted.items()},
            temporary_path / "adapter_model.safetensors",
        )
        save_tokenizer(temporary_path)


def _convert_gpt2_adapter(adapters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Combine the adapters of q, k and v into one of three times the rank on transformers' joint matrix."""
    converted = {}
    for name, weight in adapters.items():
        module, side, _ = name.rsplit(".", 2)
        if module.endswith(("k_proj", "v_proj")):
            continue
        if module.endswith("q_proj"):
            parts = [adapters[part] for part in gpt2.get_qkv_names(name)]
            weight = torch.cat(parts) if side == "lora_a" else torch.block_diag(*parts)
        hf_name = convert_weights.get_mapped_key(module, gpt2.TO_HF)
        converted[f"base_model.model.{hf_name}.lora_{side[-1].upper()}.weight"] = weight
    return converted
