"""Times training steps in separate processes, which alternate on the same batches so that they see the same noise."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.measure import read_memory_gib, reset_peak_memory, start_process
from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.packing import list_sequences
from negaposi_recipe.types import Triplet
from negaposi_recipe.utils.device import configure_allocator, resolve_device

Round = list[list[Triplet]]  # the batches that are timed together


class Stepper(NamedTuple):
    collate: Callable[[list[Triplet]], Any]  # not timed: data loader workers do it on both sides
    step: Callable[[Any], Any]


Implementation = Callable[[Config, Path], Stepper]
_stepper: Stepper  # in an implementation's process


class Timing(NamedTuple):
    seconds: list[float]  # per step, in each round
    memory_gib: float  # on the CPU, the peak beyond weights and optimizer state; on a GPU, all that torch reserves


def _time_round(batches: Round) -> float:
    inputs = [_stepper.collate(batch) for batch in batches]
    start_time = time.perf_counter()
    for item in inputs:
        _stepper.step(item)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / len(batches)


def _warm_up(implementation: Implementation, config: Config, model_directory: Path, batches: Round) -> float:
    """Reach the steady state of a long run, and return the peak memory."""
    global _stepper
    configure_allocator()
    _stepper = implementation(config, model_directory)
    if resolve_device(config.device).type == "cuda":  # kernels are selected, compiled and captured per shape
        _time_round(batches * 2)
        return torch.cuda.max_memory_reserved() / 2**30
    _time_round([batches[0][:1]])  # creates the optimizer state
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak_memory()
    baseline = read_memory_gib("VmRSS")
    _time_round(
        [max(batches, key=lambda batch: size(len(s.inputs) for s in list_sequences(batch))) for size in (max, sum)]
    )
    return read_memory_gib("VmHWM") - baseline


def run_paired_benchmark(
    implementations: Sequence[Implementation], config: Config, model_directory: Path, rounds: list[Round]
) -> list[Timing]:
    with ExitStack() as stack:
        processes, warm_ups = [stack.enter_context(start_process()) for _ in implementations], []
        for process, implementation in zip(processes, implementations, strict=True):
            warm_ups.append(process.submit(_warm_up, implementation, config, model_directory, list(chain(*rounds))))
            if resolve_device(config.device).type != "cuda":  # GPU implementations compile concurrently
                warm_ups[-1].result()
        memory = [future.result() for future in warm_ups]
        seconds = [[process.submit(_time_round, batches).result() for process in processes] for batches in rounds]
    return [Timing(list(times), peak) for times, peak in zip(zip(*seconds, strict=True), memory, strict=True)]
