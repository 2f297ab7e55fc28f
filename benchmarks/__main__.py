"""Runs the benchmarks and prints one table. Nothing else should be running. Linux only."""

import argparse
import sys
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import commands, inference, scaling, training
from benchmarks.measure import HEADER
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import handle_cli_errors
from tests.support.runs import find_program

ANY_DEVICE = [
    training.benchmark_step,
    training.benchmark_dpo,
    training.benchmark_long_prompts,
    training.benchmark_batch_sizes,
    training.benchmark_lora,
    training.benchmark_conversations,
    inference.benchmark_transformers_generation,
    commands.benchmark_startup,
    scaling.benchmark_data,
]
NEEDS_CUDA = [training.benchmark_llama, commands.benchmark_epoch]
NEEDS_RUN = [
    inference.benchmark_generation,
    inference.benchmark_scoring,
    scaling.benchmark_scoring_growth,
    scaling.benchmark_utilities,
]
BENCHMARKS = {
    function.__name__.removeprefix("benchmark_"): function for function in ANY_DEVICE + NEEDS_CUDA + NEEDS_RUN
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as dataset.source=data.7z")
    parser.add_argument("--only", type=lambda names: names.split(","), help=f"some of {','.join(BENCHMARKS)}")
    parser.add_argument("--run", type=Path, default=Path("runs/benchmark"), help="a run of `ours`; trained if missing")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--blocks", type=int, default=4, help="of 128 prompts (2,048 on a GPU), for generation")
    parser.add_argument("--seed", type=int, default=0, help="selects the batches")
    parser.add_argument("--quick", action="store_true", help="time the step against the tuned loop only")
    options = parser.parse_args()
    if unknown := set(options.only or ()) - BENCHMARKS.keys():
        parser.error(f"--only: there is no {unknown.pop()}")
    available = [
        function for function in BENCHMARKS.values() if function not in NEEDS_CUDA or torch.cuda.is_available()
    ]
    selected = [BENCHMARKS[name] for name in options.only] if options.only else available
    if set(selected) & set(NEEDS_RUN) and not RunDirectory(options.run).metrics_path.exists():
        print(f"Training {options.run} for 200 steps first.", file=sys.stderr)
        arguments = "run", "negaposi_recipe", "--config", "ours", "max_steps=200", *options.overrides
        commands.time_command(find_program("tune"), *arguments, f"output_dir={options.run}")
    rows = []
    for benchmark in selected:
        for result in benchmark(options):
            rows.append(result.format_cells())
            print(" | ".join(rows[-1]), file=sys.stderr, flush=True)
    print(tabulate(rows, HEADER, "github", disable_numparse=True))


if __name__ == "__main__":
    with handle_cli_errors():
        main()
