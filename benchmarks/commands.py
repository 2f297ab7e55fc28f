"""Whole processes, with warm caches."""

import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Result, measure_seconds
from negaposi_recipe.runs.directory import RunDirectory
from tests.support.runs import find_program


def time_command(*arguments: object) -> float:
    return measure_seconds(subprocess.run, list(map(str, arguments)), check=True, capture_output=True)


def time_first_step(*overrides: str) -> tuple[float, float]:
    """Return the seconds from the start of `tune run` until its first step begins, and until it ends."""
    with tempfile.TemporaryDirectory() as directory:
        log, start_time = Path(directory, "log.jsonl"), time.perf_counter()
        arguments = [
            find_program("tune"),
            "run",
            "negaposi_recipe",
            "--config",
            "ours",
            *overrides,
            f"output_dir={directory}",
        ]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while not (log.exists() and log.stat().st_size) and process.poll() is None:
                time.sleep(0.01)
            ended = time.perf_counter() - start_time
            process.kill()
        return ended - json.loads(log.read_text().splitlines()[0])["seconds"], ended


def benchmark_startup(options: Namespace) -> Iterator[Result]:
    rounds = range(options.rounds)
    time_first_step(*options.overrides)
    begins, ends = zip(*(time_first_step(*options.overrides) for _ in rounds), strict=True)
    tune = [time_command(sys.executable, "-c", "import torchtune.training") for _ in rounds]
    yield Result("Start, until the first step begins", "Importing torchtune.training", begins, tune)
    yield Result("Start, until the first step ends", "Importing torchtune.training", ends, tune)
    torch = [time_command(sys.executable, "-c", "import torch") for _ in rounds]
    for argument in "--help", "ls":
        yield Result(
            f"negaposi {argument}",
            "Importing torch",
            [time_command(find_program("negaposi"), argument) for _ in rounds],
            torch,
        )


def benchmark_epoch(options: Namespace) -> Iterator[Result]:
    """A whole run of `ours`, from process start to the report."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = "run", "negaposi_recipe", "--config", "ours", *options.overrides, f"output_dir={directory}"
        total = time_command(find_program("tune"), *arguments)
        step_seconds = sum(line.get("seconds", 0) for line in RunDirectory(directory).read_log())
    yield Result("An epoch of ours, start to report", "Its steps alone", [total], [step_seconds])
