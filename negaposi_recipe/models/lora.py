"""LoRA and QLoRA: torchtune's layers on the torchtune backend, and peft's on the transformers backend."""

import math
import re
import warnings
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchao.dtypes.nf4tensor import NF4Tensor, linear_nf4, to_nf4
from torchtune.modules.peft import LoRALinear
lazy import peft
lazy from transformers.pytorch_utils import Conv1D

from negaposi_recipe.config.schema import LoraConfig
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.stop_token import merge_token_updates
from negaposi_recipe.models.transformers_backbone import TransformersBackbone
from negaposi_recipe.ops.linear import apply_linear
from negaposi_recipe.utils.errors import UserError

_NF4_BLOCK = 64


class AdaptedLinear(LoRALinear):
    """torchtune's `LoRALinear`, with the scaling and the addition fused into one `addmm`."""

    def forward(self, x: Tensor) -> Tensor:
        if self._quantize_base:
            return super().forward(x.to(self.weight.dtype))
        out = apply_linear(x, self.weight, self.bias)
        if self.disabled:
            return out
        return out.addmm_(self.lora_a(x), self.lora_b.weight.T.to(out.dtype), alpha=self.alpha / self.rank)


class QuantizedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = linear_nf4(input.to(self.weight.dtype), self.weight)
        return output if self.bias is None else output + self.bias


def add_adapters(model: Backbone, lora: LoraConfig) -> None:
    """Add an fp32 adapter to each linear layer of each block. All other parameters must already be frozen."""
    if isinstance(model, TransformersBackbone):
        _add_peft_adapters(model, lora)
        return
    for name, linear in list(model.blocks.named_modules()):
        if isinstance(linear, nn.Linear):
            with torch.device("meta"):
                adapted = AdaptedLinear(
                    linear.in_features, linear.out_features, lora.rank, lora.alpha, use_bias=linear.bias is not None
                )
            adapted.to_empty(device="cpu")
            adapted.initialize_parameters()
            adapted.weight, adapted.bias = linear.weight, linear.bias
            model.blocks.set_submodule(name, adapted)


def _add_peft_adapters(model: TransformersBackbone, lora: LoraConfig) -> None:
    assert lora.rank
    names = {module: name for name, module in model.model.named_modules()}
    called: set[nn.Module] = set()
    with ExitStack() as stack, torch.no_grad():  # a layer whose weight is read directly would ignore its adapter
        for module in model.blocks.modules():
            if isinstance(module, nn.Linear | Conv1D):
                stack.enter_context(module.register_forward_hook(lambda module, *_: called.add(module)))
        model.model(input_ids=torch.arange(8)[None], use_cache=False)
    # Mamba's fused kernels read out_proj directly.
    targets = [names[m] for m in called if not re.search(r"(mixer|mamba)\.out_proj$", names[m])]
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=cast(int, lora.alpha),
        target_modules=targets,
        fan_in_fan_out=any(isinstance(m, Conv1D) for m in called),
    )
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):  # that torchao is too old for peft's use
        peft.inject_adapter_in_model(settings, model.model)
    for block in model.blocks:
        # With torchtune's order of layers, a seed gives the same adapters on both backends.
        for _, layer in sorted(block.named_modules(), key=lambda item: item[0].endswith("up_proj")):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.cast_input_dtype_enabled = False  # autocast does it
                layer.lora_A.float(), layer.lora_B.float()
                nn.init.kaiming_uniform_(layer.lora_A.get_parameter("default.weight"), a=5**0.5)


def quantize_block(block: nn.Module, device: torch.device, shard_count: int) -> None:
    """Convert the frozen weights of the adapted layers in `block` to NF4. FSDP splits them `shard_count` ways."""
    for name, layer in list(block.named_modules()):
        base: Any = getattr(layer, "base_layer", None)
        if isinstance(layer, AdaptedLinear):
            layer.weight, layer._quantize_base = _quantize_weight(name, layer.weight, device, shard_count), True
        elif base is not None:
            weight = base.weight if isinstance(base, nn.Linear) else base.weight.T.contiguous()
            quantized = layer.base_layer = QuantizedLinear(weight.shape[1], len(weight), device="meta")
            quantized.weight, quantized.bias = _quantize_weight(name, weight, device, shard_count), base.bias


def _quantize_weight(name: str, weight: Tensor, device: torch.device, shard_count: int) -> nn.Parameter:
    # torchao's default scaler block size of 256 does not divide every shape. This size does, and is independent
    # of `shard_count`, so that the weights do not depend on the number of processes.
    block_count = weight.numel() // _NF4_BLOCK
    scaler_block_size = math.gcd(256, block_count // math.gcd(block_count, 8))
    if weight.numel() % (_NF4_BLOCK * scaler_block_size * shard_count) or len(weight) % shard_count:
        raise UserError(
            f"lora.quantize: {name}, of shape {tuple(weight.shape)}, does not divide into NF4's blocks"
            + (f" on {shard_count} processes. Use 2, 4 or 8, or parallel=ddp." if shard_count > 1 else ".")
        )
    # On one CPU core, 1B weights take two minutes.
    return nn.Parameter(to_nf4(weight.detach().to(device), _NF4_BLOCK, scaler_block_size), requires_grad=False)


def merge_adapters(model: Backbone, weights: dict[str, Tensor], lora: LoraConfig, precision: str) -> dict[str, Tensor]:
    """Merge the adapters in `weights`, the state dict of `model`. QLoRA merges into the dequantized weights."""
    assert lora.rank and lora.alpha
    # Rounding to bf16 loses much of a small update, so fp32 is the default.
    dtype, merged = torch.bfloat16 if precision == "bf16" else torch.float32, {}
    conv1d = uses_conv1d(model)
    for name, weight in (weights | merge_token_updates(weights)).items():
        if re.search(r"\.(lora_[abAB]|parametrizations)\.", name):
            continue
        is_quantized, name = isinstance(weight, NF4Tensor), name.replace(".base_layer.", ".")
        weight, module = weight.get_original_weight() if is_quantized else weight, name.removesuffix(".weight")  # type: ignore[attr-defined]
        if (a := weights.get(f"{module}.lora_a.weight")) is not None:
            weight = torch.addmm(weight.float(), weights[f"{module}.lora_b.weight"], a, alpha=lora.alpha / lora.rank)
        elif (a := weights.get(f"{module}.lora_A.default.weight")) is not None:
            weight = weight.T if conv1d and not is_quantized else weight
            weight = torch.addmm(
                weight.float(), weights[f"{module}.lora_B.default.weight"], a, alpha=lora.alpha / lora.rank
            )
            weight = weight.T.contiguous() if conv1d else weight
        merged[name] = weight.to(dtype) if weight.is_floating_point() else weight
    return merged


def uses_conv1d(model: Backbone) -> bool:
    """Return whether peft adapted transformers' `Conv1D` layers, which store their weights transposed."""
    return any(getattr(module, "fan_in_fan_out", False) for module in model.modules())
