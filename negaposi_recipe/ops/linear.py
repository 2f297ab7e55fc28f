"""Linear layers that run fp32 matmuls on oneDNN where it is faster than torch's default, MKL."""

from typing import Any

import torch
from torch import Tensor, nn

# On AMD's CPUs with AVX-512, MKL is half as fast as oneDNN. On those with only AVX2, it is up to twice as fast.
USE_ONEDNN = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_HEAD_ROWS = 2**14  # for a weight as tall as an LM head's, oneDNN is faster with AVX2 too


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a matmul on `x` under the current autocast state."""
    device_type = x.device.type
    return (
        torch.get_autocast_dtype(device_type) if not x.is_meta and torch.is_autocast_enabled(device_type) else x.dtype
    )


def _uses_onednn(x: Tensor, is_head: bool = False) -> bool:
    return (
        (USE_ONEDNN or (is_head and torch.backends.mkl.is_available()))
        and x.is_cpu
        and get_compute_dtype(x) == torch.float32
    )


def linear_no_grad(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, without recording a gradient."""
    with torch.no_grad():
        if _uses_onednn(x, len(weight) >= _MIN_HEAD_ROWS):
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return nn.functional.linear(x, weight, bias)


def compute_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `grad.T @ x` in `dtype`, with `grad`: `[rows, out_features]` and `x`: `[rows, in_features]`."""
    if _uses_onednn(x):
        return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]
    if x.is_cuda and dtype not in (None, x.dtype) and torch.cuda.get_device_capability(x.device) >= (8, 0):
        with torch.autocast("cuda", enabled=False):
            return torch.mm(grad.T, x, out_dtype=dtype)
    return (grad.T @ x).to(dtype or x.dtype)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear_no_grad(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight), needs_grad = grads, ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear_no_grad(grad, weight.T) if needs_grad[0] else None,
            compute_weight_gradient(grad, x, weight) if needs_grad[1] else None,
            grad.sum(0) if needs_grad[2] else None,
        )


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Map `x`: `[..., in_features]` to `[..., out_features]`."""
    if _uses_onednn(x):
        return _OneDNNLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)
