"""Device and precision selection, and allocator settings."""

import ctypes
import os
import platform
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_map_only

from negaposi_recipe.utils.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def resolve_device(setting: str) -> torch.device:
    """Return the device for the `device` setting. On CUDA, make it the current device."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    try:
        device = torch.device(next(filter(available.get, available)) if setting == "auto" else setting)
    except RuntimeError:
        device = torch.device("meta")
    if not available.get(device.type):
        raise UserError(
            f"device={setting} is not available. Use auto or {' or '.join(filter(available.get, available))}."
        )
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", device.index or 0))
        if index >= torch.cuda.device_count():
            raise UserError(f"CUDA device {index} does not exist. Lower --nproc_per_node, or change device.")
        torch.cuda.set_device(device := torch.device("cuda", index))
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN compiles a kernel per shape; shapes vary by step
    return device


def resolve_precision(setting: str, device: torch.device) -> str:
    """Resolve `auto` to bf16 only with native support: emulated bf16 is several times slower than fp32."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return "bf16" if has_bf16 else "fp32"


def get_gpu_memory(device: torch.device) -> int:
    """Return the total memory of a CUDA device in bytes, or 0 for other devices."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def move_to_device[T](value: T, device: torch.device) -> T:
    """Copy every tensor in a nested tuple to `device`.

    The copy is asynchronous on CUDA only: on MPS, the source could be freed before it is read.
    """
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), value)


def configure_allocator() -> None:
    """Make glibc reuse freed memory, which avoids page faults on every large tensor allocation."""
    # oneDNN caches 1,024 kernels, one per shape, and shapes vary by step. Stale kernels fragment the heap.
    # It reads these variables at its first matmul.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "64")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the default generator of `device`. `torch.manual_seed` is slow, because it visits every backend."""
    (torch.cuda.manual_seed if device.type == "cuda" else torch.manual_seed)(seed)


def start_host_copy(values: torch.Tensor) -> Callable[[], list[float]]:
    """Start copying a vector to the host. The returned function waits for that copy only, not for later work."""
    if not values.is_cuda:
        return values.tolist
    copy, event = values.to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()

    def wait_for_values() -> list[float]:
        event.synchronize()
        return copy.tolist()

    return wait_for_values
