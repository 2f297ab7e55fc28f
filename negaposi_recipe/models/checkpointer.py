"""Reads and writes weights in transformers' format."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from torch import Tensor
from torchtune.models import convert_weights
from torchtune.models.qwen2._convert_weights import qwen2_hf_to_tune, qwen2_tune_to_hf
from torchtune.training import MODEL_KEY, FullModelHFCheckpointer

from negaposi_recipe.models import gpt2
from negaposi_recipe.models.backends import read_model_config, read_weight_file
from negaposi_recipe.models.hub import list_weight_files
from negaposi_recipe.utils.errors import UserError


class Checkpointer(FullModelHFCheckpointer):
    """torchtune's checkpointer, extended with GPT-2. It detects the family and the files from `checkpoint_dir`."""

    def __init__(self, checkpoint_dir: str, output_dir: str) -> None:
        directory = Path(checkpoint_dir)
        self.config = read_model_config(directory)
        files = list_weight_files(directory)
        if missing := [file.name for file in files if not file.exists()] if files else ["model.safetensors"]:
            raise UserError(f"{directory} has no weight file {missing[0]}.")
        with tempfile.TemporaryDirectory() as unused:  # torchtune creates output_dir even for loading
            super().__init__(checkpoint_dir, [file.name for file in files], "LLAMA3", unused)
        self._output_dir = Path(output_dir)

    def _convert_weights(self, weights: dict[str, Tensor], to_hf: bool) -> dict[str, Tensor]:
        config = self.config
        if config.model_type == "gpt2":
            return gpt2.convert_tune_to_hf(weights) if to_hf else gpt2.convert_hf_to_tune(weights)
        sizes = config.num_attention_heads, config.num_key_value_heads, config.hidden_size
        if config.model_type == "qwen2":
            return (qwen2_tune_to_hf if to_hf else qwen2_hf_to_tune)(weights, *sizes)
        return (convert_weights.tune_to_hf if to_hf else convert_weights.hf_to_tune)(weights, *sizes)

    def load_checkpoint(self) -> dict[str, Any]:
        weights: dict[str, Tensor] = {}
        for path in self._checkpoint_paths:
            weights.update(read_weight_file(path))
        if self.config.tie_word_embeddings:
            weights.pop("lm_head.weight", None)
        try:
            return {MODEL_KEY: self._convert_weights(weights, to_hf=False)}
        except Exception as error:  # torchtune raises a plain Exception
            if not isinstance(error.__cause__, KeyError):
                raise
            raise UserError(
                f"{self._checkpoint_dir} contains a weight that the model family does not have: {error.__cause__}."
            ) from None

    def save_checkpoint(self, state_dict: dict[str, Any], epoch: int, **_: Any) -> None:
        directory = self._output_dir / f"epoch_{epoch}"
        directory.mkdir(parents=True)
        save_torch_state_dict(self._convert_weights(state_dict[MODEL_KEY], to_hf=True), directory)
