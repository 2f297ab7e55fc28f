"""Process groups and sharded tensors. In a single process, every collective is a no-op."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
lazy from torchao.dtypes.nf4tensor import NF4Tensor
lazy from torchtune.training._distributed import _gather_nf4_tensor

from negaposi_recipe.utils.errors import UserError


class DistributedContext:
    """The rank, world size and device of a process started by torchrun."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self.world_size > 1 and device.type == "mps":
            raise UserError("device=mps supports one process only. Remove --nproc_per_node, or set device=cpu.")
        if self.world_size > 1 and not dist.is_initialized():
            # Gloo carries host values without a GPU sync. The long timeout covers uneven generation.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=dist.default_pg_timeout * 8)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def all_gather(self, value: Any) -> list[Any]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.all_reduce_sum(torch.zeros(1))

    def shard_module(self, module: nn.Module) -> None:
        fully_shard(module, mesh=init_device_mesh(self.device.type, (self.world_size,)))

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


def reshard_root(model: nn.Module) -> None:
    """Free the FSDP root's gathered weights, which remain after a forward pass with no backward pass."""
    if isinstance(model, FSDPModule):
        model.reshard()


def gather_full_tensor(value: Any, device: torch.device | str = "cpu") -> Any:
    """Return `value` on `device`, gathered if it is sharded. This is a collective call."""
    if isinstance(value, DTensor):
        value = _gather_nf4_tensor(value) if isinstance(value._local_tensor, NF4Tensor) else value.full_tensor()
    return value.detach().to(device) if isinstance(value, Tensor) else value


def shard_like_parameter(value: Any, parameter: Tensor) -> Any:
    """Return this rank's shard of the full tensor `value`, with the placement of `parameter`."""
    if not (isinstance(parameter, DTensor) and isinstance(value, Tensor)):
        return value
    if value.shape == parameter.shape:
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value.clone()  # the full tensor is memory-mapped from the checkpoint
