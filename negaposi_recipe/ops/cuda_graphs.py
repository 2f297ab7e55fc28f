"""Replays functions of static-shaped tensors as CUDA graphs."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from negaposi_recipe.utils.device import get_gpu_memory, move_to_device
from negaposi_recipe.utils.errors import get_first_line
from negaposi_recipe.utils.logging import log_warning

MAX_GRAPH_COUNT = 256


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphCache:
    """Runs a function eagerly at the first call with a key, captures it at the second, and then replays it.

    All graphs share one memory pool, so a function must leave nothing in it but its output.

    Args:
        device: The device of the functions' inputs.
        enabled: If False, or after a capture fails, every call is eager.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device, self.enabled = device, enabled and device.type == "cuda"
        self.replay_count = 0
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._seen_keys: set[Hashable] = set()

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`, with `inputs` copied to the device.

        `key` must determine the shapes of `inputs` and every host-side value that `function` uses.
        """
        if self.device.type == "cuda":
            inputs = tuple(tensor.pin_memory() if tensor.is_cpu else tensor for tensor in inputs)
        if self.enabled and key not in self._graphs:
            if key in self._seen_keys and len(self._graphs) < MAX_GRAPH_COUNT:
                self._capture_graph(key, function, inputs)
            self._seen_keys.add(key)
        if not (captured := self._graphs.get(key)):
            return function(*move_to_device(inputs, self.device))
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        self.replay_count += 1
        return captured.output.clone()

    def clear(self) -> None:
        self._graphs.clear()
        self._seen_keys.clear()

    def disable(self, reason: str) -> None:
        log_warning(f"Continuing without CUDA graphs: {reason}.")
        self.enabled = False
        self.clear()

    def _capture_graph(self, key: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        graph, static_inputs = torch.cuda.CUDAGraph(), [torch.empty_like(x, device=self.device) for x in inputs]
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        torch.cuda.synchronize()
        if 3 * torch.cuda.memory_reserved() > get_gpu_memory(self.device):  # a capture cannot release cached blocks
            torch.cuda.empty_cache()
        try:
            # `torch.cuda.graph` would empty the allocator's cache at every capture.
            with torch.cuda.stream(_get_capture_stream(self.device)), _forbid_synchronization():
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = function(*static_inputs)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            self.disable(f"capture failed ({get_first_line(error)})")
        else:
            self._graphs[key] = _CapturedGraph(graph, static_inputs, output)


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise before a host sync reaches the driver, where it would invalidate the capture and the allocator's state."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
