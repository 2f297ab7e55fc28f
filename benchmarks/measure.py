"""Timing, memory measurement and result rows."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

HEADER = ["Interface", "Peer", "negaposi", "Peer's", "Peer / negaposi", "Spread"]


class Result(NamedTuple):
    """One row of the table. `costs` and `peer_costs` are paired: the same work in each round."""

    interface: str
    peer_name: str
    costs: Sequence[float]
    peer_costs: Sequence[float]
    unit: str = "s"

    def format_cells(self) -> list[str]:
        ratios = [peer / cost for cost, peer in zip(self.costs, self.peer_costs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
        means = (f"{statistics.mean(values):,.5g} {self.unit}" for values in (self.costs, self.peer_costs))
        return [self.interface, self.peer_name, *means, f"{sum(self.peer_costs) / sum(self.costs):.2f}", spread]


def measure_seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def read_memory_gib(field: str) -> float:
    """Return this process's current (VmRSS) or peak (VmHWM) memory."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def start_process() -> ProcessPoolExecutor:
    """Start a process that inherits no memory or caches."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with start_process() as process:
        return process.submit(function, *arguments).result()
