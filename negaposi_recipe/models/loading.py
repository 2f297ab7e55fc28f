"""Loads a model directory as a backbone, and exports weights in transformers' format."""

import inspect
import re
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torchtune.training import MODEL_KEY
lazy import transformers

from negaposi_recipe.config.instantiation import instantiate_component
from negaposi_recipe.config.schema import Config
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.backends import read_model_config
from negaposi_recipe.models.decoder import TreeDecoder
from negaposi_recipe.models.hub import list_weight_files
from negaposi_recipe.models.probe import select_model_mode
from negaposi_recipe.models.transformers_backbone import TransformersBackbone
from negaposi_recipe.ops.head import center_rows
from negaposi_recipe.ops.linear import Linear
from negaposi_recipe.utils.errors import UserError, explain_error, get_first_line
from negaposi_recipe.utils.filesystem import atomic_write, read_json, remove_path, write_json

_DROPOUT_KEY = re.compile(r".*(dropout|pdrop|dropout_prob|dropout_rate)")


def load_model(config: Config, directory: Path, weights: dict[str, Tensor] | None = None) -> Backbone:
    """Load the model on the CPU in its stored dtype, memory-mapped. `weights` replaces the stored weights.

    A transformers backbone must be moved to its device and passed to `select_model_mode` before use.
    """
    if config.backend == "transformers":
        return TransformersBackbone(_load_transformers(directory, config.dropout, weights))
    with torch.device("meta"):
        built = instantiate_component(
            config.model, "model", folder=directory, max_seq_len=config.max_seq_len, dropout=config.dropout
        )
    model = TreeDecoder(built)
    if weights is None:
        with tempfile.TemporaryDirectory() as unused:
            weights = _build_checkpointer(config, directory, Path(unused)).load_checkpoint()[MODEL_KEY]
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name, _ in sorted(expected_shapes.items() ^ {name: tensor.shape for name, tensor in weights.items()}.items()):
        raise UserError(
            f"The weights in {directory} do not match the model: {name} is missing, unexpected or of another shape."
        )
    model.load_state_dict(weights, assign=True)
    for module in model.modules():
        if rope_init := getattr(module, "rope_init", None):  # RoPE buffers are not in the state dict
            rope_init()
    return model


def _build_checkpointer(config: Config, directory: Path, output: Path) -> Any:
    files = [file.name for file in list_weight_files(directory)]
    return instantiate_component(
        config.checkpointer,
        "checkpointer",
        checkpoint_dir=str(directory),
        checkpoint_files=files,
        output_dir=str(output),
    )


def _load_transformers(directory: Path, dropout: float | None = None, weights: dict[str, Tensor] | None = None) -> Any:
    """Load the checkpoint's own class, so that the other parts of a multimodal model are exported too."""
    model_config = read_model_config(directory)
    if getattr(model_config, "quantization_config", None) or model_config.is_encoder_decoder:
        raise UserError(f"base_model must be a decoder-only model without quantization_config; {directory} is not.")
    text_config = model_config.get_text_config(decoder=True)
    for key, value in text_config.to_dict().items():
        if dropout is not None and _DROPOUT_KEY.fullmatch(key) and isinstance(value, int | float):
            setattr(text_config, key, float(dropout))
    model_class: Any = getattr(transformers, (model_config.architectures or ["AutoModelForCausalLM"])[0], None)
    if not (inspect.isclass(model_class) and issubclass(model_class, transformers.GenerationMixin)):
        model_class = transformers.AutoModelForCausalLM
    dtype = _get_widest_dtype(weights) if weights else "auto"
    transformers.utils.logging.disable_progress_bar()
    try:
        model, info = model_class.from_pretrained(directory, config=model_config, dtype=dtype, output_loading_info=True)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            explain_error(error) or f"transformers cannot load {directory} as a causal LM: {get_first_line(error)}"
        ) from None
    for name in sorted(info["missing_keys"]):
        raise UserError(f"The weights in {directory} do not match the model: {name} is missing.")
    if weights:
        model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()})
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model


def load_for_generation(
    config: Config, directory: Path, device: torch.device, weights: dict[str, Tensor] | None = None
) -> Backbone:
    """Load the model for inference on `device`, in `eval.precision`. `weights` replaces the stored weights."""
    model = load_model(config, directory, weights).requires_grad_(False).eval()
    dtype = torch.bfloat16 if config.eval.precision == "bf16" else torch.float32
    full_head = model.lm_head_weight.detach()
    cast_parameters(model, dtype)
    select_model_mode(model.to(device), config.max_seq_len)
    if dtype.itemsize < full_head.element_size() and model.shares_prefixes:
        model.replace_lm_head(center_rows(full_head).to(device, dtype))
    return model


def cast_parameters(module: nn.Module, dtype: torch.dtype, skipped: Collection[Tensor] = frozenset()) -> None:
    """Cast parameters to `dtype`. RoPE buffers and the scale of torchtune's RMSNorm stay in fp32."""
    for name, parameter in module.named_parameters():
        if parameter not in skipped:
            parameter.data = parameter.data.to(torch.float32 if name.split(".")[-1] == "scale" else dtype)


def export_model(
    config: Config,
    base_directory: Path,
    weights: dict[str, Tensor],
    save_tokenizer: Callable[[Path], None],
    directory: Path,
) -> None:
    """Write `weights` to `directory` as a transformers model with the config of `base_directory`."""
    dtype = str(_get_widest_dtype(weights)).removeprefix("torch.")
    with atomic_write(directory) as temporary_path:
        if config.backend == "transformers":
            _load_transformers(base_directory, weights=weights).save_pretrained(temporary_path)
        else:
            remove_path(staging := directory.with_name(".staging"))  # torchtune's checkpointers write to a subdirectory
            checkpointer = _build_checkpointer(config, base_directory, staging)
            checkpointer.load_checkpoint()  # builds the shard map
            checkpointer.save_checkpoint({MODEL_KEY: weights}, epoch=0)
            (staging / "epoch_0").replace(temporary_path)
            remove_path(staging)
        settings = read_json(base_directory / "config.json")
        for values in (
            settings,
            *(value for key, value in settings.items() if key.endswith("_config") and isinstance(value, dict)),
        ):
            if values.pop("torch_dtype", None) or "dtype" in values or values is settings:
                values["dtype"] = dtype  # otherwise fp32 weights would be loaded in the base model's dtype
        write_json(temporary_path / "config.json", settings)
        save_tokenizer(temporary_path)


def _get_widest_dtype(weights: dict[str, Tensor]) -> torch.dtype:
    matrices = (tensor for tensor in weights.values() if tensor.dim() > 1 and tensor.is_floating_point())
    return max((tensor.dtype for tensor in matrices), key=lambda dtype: dtype.itemsize)
