"""Starts the runs of an experiment, one after another or several at once."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import log_info
lazy from negaposi_recipe.recipe import run_recipe

JOBS_HELP = "concurrent runs, each logged to DIRECTORY/RUN.log"


@dataclass(frozen=True)
class Launcher:
    directory: Path
    job_count: int = 1  # above 1, each run is a subprocess with an equal share of the cores

    def complete_run(self, name: str, config: str, overrides: Sequence[str]) -> RunDirectory:
        """Do whatever training and evaluation remains for the run `name`."""
        run = RunDirectory(self.directory / name)
        overrides = [*overrides, "dataset.split_seed=0", f"output_dir={run.path}"]
        if self.job_count == 1:
            run_recipe(load_config(config, overrides))
            return run
        self.directory.mkdir(parents=True, exist_ok=True)
        environment = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.job_count)), **os.environ}
        with (log_path := self.directory / f"{name}.log").open("a") as log:
            command = [sys.executable, "-m", "negaposi_recipe", "--config", config, *overrides]
            if subprocess.run(command, stdout=log, stderr=log, env=environment).returncode:
                raise UserError(f"The run {name} failed. See {log_path}.")
        log_info(f"Finished {name}.")
        return run

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `function` to `job_count` items at a time. An error cancels those that have not started."""
        if self.job_count == 1:  # signal handlers work only in the main thread
            return [function(item) for item in items]
        with ThreadPoolExecutor(self.job_count) as executor:
            return list(executor.map(function, items))
