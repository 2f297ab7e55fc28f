"""Runs every row of the paper's Tables 1 and 2, `sft` and `faithful`, and tabulates them beside the paper's scores.

    python recipes/reproduce.py DIRECTORY --seeds 0,1,2 --jobs 4
    python recipes/reproduce.py DIRECTORY max_steps=400 --only ours,baseline

Each run is a whole epoch unless a key=value override changes that. Run the same command again to resume.
DIRECTORY/tables.md covers every finished run of that length in DIRECTORY.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from launcher import JOBS_HELP, Launcher
from scipy import stats

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.config.schema import Config
from negaposi_recipe.evaluation.comparison import Result, System, compare_systems, load_run
from negaposi_recipe.metrics.definitions import METRICS
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.reporting import paper
from negaposi_recipe.reporting.tables import (
    format_compact_table,
    format_difference_with_interval,
    format_interval,
    format_number,
)
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import UserError, handle_cli_errors, suggest_nearest
from negaposi_recipe.utils.filesystem import read_json, write_text

ROWS = (*paper.CONFIGS, "sft", "sft_cosine", "faithful")
ROW_OVERRIDES = {"faithful": ["loss.nega=64"]}  # only a third of OpenDialKG's turns have knowledge and are mined
METADATA_KEYS = ("signature", "format_version")  # beside the splits in metrics.json
FAITHFULNESS = ("unsupported", "f1", "kf1", "ef1", "copied", "length")
# Within each group, differences are from its first row.
SMALLER_SWAPS = [["baseline_entity", "ours_entity"], ["baseline_span", "ours_span"]]
TABLES = {
    "Table 1, corruptions": (paper.COLUMNS, [["baseline", "ours"], *SMALLER_SWAPS]),
    "Table 2, ablations": (paper.COLUMNS, [["ours", "ablation_posi", "ablation_nega", "sft"]]),
    "Unsupported entities": (FAITHFULNESS, [["sft_cosine", "faithful"], ["sft", "baseline", "ours"], *SMALLER_SWAPS]),
}
LEGEND = (
    '"Over seeds" is the 95% t interval of the difference between runs with the same seed, on these test sets. Where '
    "the runs' replies are available, other brackets are 95% intervals from resampling dialogues, and * is p < 0.05 in "
    "the paired test, not corrected for the number of tests. Those two do not cover seed variance."
)


class FinishedRun(NamedTuple):
    seed: int
    metrics: dict[str, dict[str, float | None]]  # by split
    system: System | None  # None if the directory holds only config.yaml and metrics.json


def load_finished_runs(directory: Path, name: str, config: Config, scorer: Scorer) -> Iterator[FinishedRun]:
    """Load the runs of the row `name` that have the length of `config`; others may have been extended."""
    for run in map(RunDirectory, [directory / name, *sorted(directory.glob(f"{name}-seed*/"))]):
        if run.metrics_path.exists() and not (run.exists and run.read_state().is_training):
            stored = load_config(str(run.config_path))
            if (stored.epochs, stored.max_steps) == (config.epochs, config.max_steps):
                metrics = {key: value for key, value in read_json(run.metrics_path).items() if key not in METADATA_KEYS}
                yield FinishedRun(stored.seed, metrics, load_run(run, name, scorer) if run.exists else None)


def list_values(runs: list[FinishedRun], split: str, metric: str) -> dict[int, float]:
    """Return the metric by seed."""
    return {run.seed: value for run in runs if (value := run.metrics[split].get(metric)) is not None}


def format_seed_interval(values: dict[int, float], baseline_values: dict[int, float]) -> str:
    differences = [values[seed] - baseline_values[seed] for seed in values.keys() & baseline_values.keys()]
    if len(differences) < 2:
        return ""
    mean, margin = fmean(differences), stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"[{mean - margin:.2f}, {mean + margin:.2f}]"


def resample_dialogues(rows: dict[str, list[FinishedRun]], split: str) -> dict[str, dict[str, Result]]:
    """Return each row's results against the first, or none if the replies of a run are missing."""
    systems = [run.system for runs in rows.values() for run in runs]
    if not all(systems):
        return {name: {} for name in rows}
    groups = compare_systems(systems).results[split]
    if len(groups) != len(rows):
        raise UserError(f"Seeds of one of {', '.join(rows)} differ in other settings too. Use another directory.")
    return dict(zip(rows, groups.values(), strict=True))


def format_rows(rows: dict[str, list[FinishedRun]], split: str, metrics: Sequence[str]) -> Iterator[list[str]]:
    first, resampled = next(iter(rows)), resample_dialogues(rows, split)
    baselines = [list_values(rows[first], split, metric) for metric in metrics]
    for name, runs in rows.items():
        means, differences, seed_intervals = [], [], []
        for metric, baseline in zip(metrics, baselines, strict=True):
            values, result = list_values(runs, split, metric), resampled[name].get(metric)
            mean = fmean(values.values()) if values else None
            means.append(f"{format_number(mean)} {format_interval(result and result.estimate)}")
            if result:
                differences.append(format_difference_with_interval(result.difference))
            else:
                differences.append(f"{mean - fmean(baseline.values()):+.2f}" if values and baseline else "")
            seed_intervals.append(format_seed_interval(values, baseline))
        yield [f"**{name} ({len(runs)} seeds)**" if len(runs) > 1 else f"**{name}**", *means]
        if name != first:
            yield [f"minus {first}", *differences]
            if any(seed_intervals):
                yield ["over seeds", *seed_intervals]
        if metrics == paper.COLUMNS and name in paper.CONFIGS and (scores := paper.get_paper_scores(name).get(split)):
            yield ["the paper", *map(format_number, scores.values())]


def format_tables(runs: dict[str, list[FinishedRun]]) -> Iterator[str]:
    for title, (metrics, groups) in TABLES.items():
        if present := [rows for group in groups if (rows := {name: runs[name] for name in group if runs[name]})]:
            for split in next(iter(present[0].values()))[0].metrics:
                lines = [line for rows in present for line in format_rows(rows, split, metrics)]
                table = format_compact_table(["", *(METRICS[metric].label for metric in metrics)], lines)
                yield f"## {title}: {split}\n\n{table}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split(",")], default=[0])
    parser.add_argument("--only", type=lambda text: text.split(","), default=ROWS, metavar="ROW,ROW")
    parser.add_argument("--jobs", type=int, default=1, help=JOBS_HELP)
    parser.add_argument("--tables-only", action="store_true", help="train nothing")
    arguments, overrides = parser.parse_known_args()
    for name in set(arguments.only) - set(ROWS):
        raise UserError(f"--only: there is no row {name}. {suggest_nearest(name, ROWS)}")
    config = load_config("ours", overrides)

    launcher = Launcher(arguments.directory, arguments.jobs)

    def complete_run(seed_and_row: tuple[int, str]) -> None:
        seed, name = seed_and_row
        row_overrides = [*ROW_OVERRIDES.get(name, ()), *overrides, f"seed={seed}"]
        launcher.complete_run(f"{name}-seed{seed}" if seed else name, name, row_overrides)

    launcher.map(complete_run, itertools.product([] if arguments.tables_only else arguments.seeds, arguments.only))

    scorer = Scorer(config.spacy_model, config.wordnet)
    runs = {name: list(load_finished_runs(arguments.directory, name, config, scorer)) for name in ROWS}
    write_text(arguments.directory / "tables.md", text := "\n\n".join([*format_tables(runs), LEGEND]) + "\n")
    print(text)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
