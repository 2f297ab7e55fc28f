"""How cost grows with the input, and the smaller jobs around training."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from random import Random

from benchmarks.commands import time_command
from benchmarks.inference import read_test_rows, time_scoring
from benchmarks.measure import Result, measure_seconds, read_memory_gib, reset_peak_memory, run_in_subprocess
from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.data.sources import load_corpus
from negaposi_recipe.evaluation.comparison import compare_systems, load_run
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.reporting.pages import render_report_page
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.training.checkpoints import CheckpointStore
from negaposi_recipe.utils.filesystem import write_jsonl
from tests.support.runs import find_program

TENFOLD = "Ten times the cost of a tenth"


def _measure_data_preparation(overrides: list[str], cache_directory: str) -> tuple[float, float]:
    """Seconds and peak GiB of all that a run does with its data before the first step, with empty caches."""
    config = load_config("ours", overrides)
    base = model_folder(config.base_model)
    build_dataset(load_config("ours", ["dataset.source=demo"]), base)  # imports are not the data's cost
    os.environ["NEGAPOSI_HOME"] = cache_directory
    reset_peak_memory()
    before = read_memory_gib("VmRSS")
    return measure_seconds(lambda: build_dataset(config, base).compute_fingerprint()), read_memory_gib("VmHWM") - before


def benchmark_data(options: Namespace) -> Iterator[Result]:
    corpus = load_corpus(load_config("ours", options.overrides).dataset.source)
    examples, results = [example for split in corpus.splits.values() for example in split], []
    with tempfile.TemporaryDirectory() as directory:
        for copies in 1, 10:
            records = (
                {
                    "history": [f"{m.content} {n}" for m in e.history[-3:]],
                    "knowledge": e.triples,
                    "response": f"{e.response} {n}",
                }
                for n in range(copies)
                for e in examples
            )
            write_jsonl(path := Path(directory, f"{copies}.jsonl"), records)
            results.append(run_in_subprocess(_measure_data_preparation, [f"dataset.source={path}"], directory))
    (small, small_memory), (large, large_memory) = results
    yield Result(f"Cold data preparation, {10 * len(examples):,} records", TENFOLD, [large], [10 * small])
    yield Result("Its peak memory", TENFOLD, [large_memory], [10 * small_memory], unit="GiB")


def benchmark_scoring_growth(options: Namespace) -> Iterator[Result]:
    """Add a random word to each text, so that the scorer's caches do not hit on the copies."""
    rows, rng = read_test_rows(options.run), Random(options.seed)
    pool = [word for row in rows for word in row.reference.split()]
    many = [
        row._replace(prediction=f"{row.prediction} {rng.choice(pool)}", reference=f"{row.reference} {rng.choice(pool)}")
        for row in rows * 10
    ]
    times = [run_in_subprocess(time_scoring, many)], [10 * run_in_subprocess(time_scoring, many[: len(rows)])]
    yield Result(f"Scoring {len(many):,} replies", TENFOLD, *times)


def benchmark_utilities(options: Namespace) -> Iterator[Result]:
    directory, rounds = RunDirectory(options.run), range(options.rounds)
    stored = CheckpointStore(directory.path / "checkpoints", 1)
    state, raw = stored.load(stored.list_steps()[-1]), stored.get_path(stored.list_steps()[-1]).read_bytes()

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.write(raw)
            os.fsync(file.fileno())

    with tempfile.TemporaryDirectory(dir=directory.path.parent) as scratch:
        times = [measure_seconds(CheckpointStore(Path(scratch), 1).save, n, state) for n in rounds]
        plain = [measure_seconds(write, Path(scratch, str(n))) for n in rounds]
    yield Result(f"Saving a checkpoint, {len(raw) / 2**30:.1f} GiB", "Writing as many bytes to the disk", times, plain)

    system = load_run(directory, "run", Scorer())
    replies = sum(map(len, system.rows.values()))
    times = [measure_seconds(compare_systems, [system] * 20)], [10 * measure_seconds(compare_systems, [system] * 2)]
    yield Result(f"Statistics for 20 runs of {replies:,} replies", TENFOLD, *times)
    scoring = [run_in_subprocess(time_scoring, read_test_rows(options.run))]
    compared = time_command(find_program("negaposi"), "compare", directory.path, directory.path)
    yield Result("negaposi compare, two such runs", "Scoring one of them", [compared], scoring)
    yield Result(
        "The report of one", "Scoring it", [measure_seconds(render_report_page, directory, system, None)], scoring
    )
