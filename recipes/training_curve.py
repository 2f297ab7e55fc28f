"""Trains `baseline` and `ours` for equal steps, and scores both on validation data at each quarter.

    python recipes/training_curve.py DIRECTORY --steps 1000 base_model=distilbert/distilgpt2 --jobs 2

DIRECTORY/stages/NAME-STEP keeps each quarter's replies and scores. DIRECTORY gets curve.md and curve.svg.
Run the same command again to resume.
"""

import argparse
import re
import shutil
from pathlib import Path
from statistics import fmean

from launcher import JOBS_HELP, Launcher
from matplotlib.figure import Figure

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.evaluation.comparison import Result, System, compare_systems, load_run
from negaposi_recipe.metrics.definitions import METRICS
from negaposi_recipe.metrics.rows import Row
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.reporting.tables import format_compact_table, format_difference_with_interval, format_number
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import handle_cli_errors
from negaposi_recipe.utils.filesystem import write_text

NAMES = ("baseline", "ours")
COLUMNS = ("f1", "rouge_l", "bleu4", "kf1", "ef1_lower", "perplexity")
STAGE_COUNT = 4
Curve = dict[int, dict[str, dict[str, Result]]]  # by step, name and metric


def train_stages(launcher: Launcher, name: str, steps: list[int], overrides: list[str]) -> list[RunDirectory]:
    """Extend one run to each of `steps`, and return a copy of its results at each."""
    stages = [RunDirectory(launcher.directory / "stages" / f"{name}-{step}") for step in steps]
    for step, stage in zip(steps, stages, strict=True):
        if not stage.exists:
            run = launcher.complete_run(name, name, [*overrides, "eval.splits=valid", f"max_steps={step}"])
            partial, weights = stage.path.with_suffix(".partial"), shutil.ignore_patterns("checkpoints", "model")
            shutil.copytree(run.path, partial, ignore=weights, dirs_exist_ok=True).rename(stage.path)
    return stages


def format_curve(curve: Curve) -> str:
    rows = []
    for step, results in curve.items():
        for name in NAMES:
            values = (format_number(results[name][key].estimate.value) for key in COLUMNS)
            rows.append([f"{name}, step {step}", *values])
        changes = (results["ours"][key].difference for key in COLUMNS)
        rows.append(["ours minus baseline", *map(format_difference_with_interval, changes)])
    return format_compact_table(["", *(METRICS[key].label for key in COLUMNS)], rows)


def compute_opening_shares(rows: list[Row], replies: list[str]) -> list[float | None]:
    """Return the percentage of `replies` that begin with "I", and that answer thanks with "welcome"."""
    last_turns = (row.prompt.rpartition("User:")[2].partition("\nKnowledge:")[0] for row in rows)
    answers = [reply for turn, reply in zip(last_turns, replies, strict=True) if "thank" in turn.lower()]
    matches = [bool(re.match(r"I\b", reply)) for reply in replies], ["welcome" in reply.lower() for reply in answers]
    return [100 * fmean(flags) if flags else None for flags in matches]


def format_openings(systems: dict[int, list[System]]) -> str:
    """Tabulate how far greedy replies open in a generic way, whatever the context."""
    rows = next(iter(systems.values()))[0].rows["valid"]
    replies = {"references": [row.reference for row in rows]} | {
        f"{system.name}, step {step}": [row.prediction for row in system.rows["valid"]]
        for step, pair in systems.items()
        for system in pair
    }
    lines = [[name, *map(format_number, compute_opening_shares(rows, texts))] for name, texts in replies.items()]
    return format_compact_table(["", 'Begins with "I"', 'Answers thanks with "welcome"'], lines)


def plot_curve(curve: Curve, path: Path) -> None:
    figure = Figure((7, 2.8), layout="constrained")
    scores, gap = figure.subplots(1, 2)
    for name in NAMES:
        scores.plot(list(curve), [results[name]["f1"].estimate.value for results in curve.values()], "o-", label=name)
    changes = [results["ours"]["f1"].difference for results in curve.values()]
    gap.plot(list(curve), [change.value for change in changes], "ko-")
    gap.vlines(list(curve), *zip(*(c.get_interval() or (c.value, c.value) for c in changes), strict=True), "k")
    gap.axhline(0, color="gray", linewidth=0.8)
    scores.set(xlabel="step", ylabel="validation F1", xticks=list(curve))
    gap.set(xlabel="step", ylabel="ours minus baseline, 95% interval", xticks=list(curve))
    scores.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=3901, help="default: an epoch of OpenDialKG, %(default)s")
    parser.add_argument("--jobs", type=int, default=1, help=JOBS_HELP)
    arguments, overrides = parser.parse_known_args()
    config, launcher = load_config("ours", overrides), Launcher(arguments.directory, arguments.jobs)
    steps = sorted({-(-arguments.steps * stage // STAGE_COUNT) for stage in range(1, STAGE_COUNT + 1)})
    stages = launcher.map(lambda name: train_stages(launcher, name, steps, overrides), NAMES)
    scorer = Scorer(config.spacy_model, config.wordnet)
    systems = {
        step: [load_run(run, name, scorer) for run, name in zip(runs, NAMES, strict=True)]
        for step, *runs in zip(steps, *stages, strict=True)
    }
    curve = {step: compare_systems(pair).results["valid"] for step, pair in systems.items()}
    write_text(arguments.directory / "curve.md", text := f"{format_curve(curve)}\n\n{format_openings(systems)}\n")
    plot_curve(curve, arguments.directory / "curve.svg")
    print(text)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
