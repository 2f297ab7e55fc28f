"""Compares objectives on one dataset: tunes each on validation data, then scores the test split once.

    python recipes/compare_objectives.py DIRECTORY --config defacto.yaml
    python recipes/compare_objectives.py DIRECTORY --config defacto.yaml --test dpo_nll,first_token

Every objective continues from one run of plain fine-tuning, `start`, for the same steps on the same data, and so does
the control, `sft`. Each gets --trials runs, which search its weight for the fewest errors at a cost of at most 3%:

    errors  the product of first_error_probability and unsupported, of those that the validation data has
    cost    the relative fall of f1 or, if there are bad replies and it is larger, the rise of perplexity

The `unpaired` objectives do not train on the good replies. Their control is `start`, and their cost includes
unmarked_probability. DIRECTORY gets validation.md and test.md. Run the same command again to resume.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launcher import JOBS_HELP, Launcher

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.evaluation.comparison import compare_systems, load_run
from negaposi_recipe.metrics.definitions import get_metric
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.reporting.tables import format_compact_table, format_difference_with_interval, format_number
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import UserError, handle_cli_errors, suggest_nearest
from negaposi_recipe.utils.filesystem import read_json, write_text


class Objective(NamedTuple):
    overrides: tuple[str, ...]
    key: str  # the tuned setting; a larger value trades more cost for fewer errors
    initial_value: float
    control: str = "sft"


SFT = ("loss=negaposi_recipe.loss.NegaPosiLoss", "loss.nega=0", "loss.kl=0")
DPO, CONTRAST, FIRST_TOKEN = (
    f"loss=negaposi_recipe.group_loss.{name}Loss" for name in ("DPO", "DivergenceContrast", "FirstToken")
)
UNPAIRED = ("loss.posi=0", "loss.kl=1")
OBJECTIVES = {
    "dpo": Objective((DPO, "loss.posi=0"), "optimizer.lr", 4e-6),
    "dpo_nll": Objective((DPO,), "loss.weight", 0.25),
    "token": Objective((), "loss.nega", 2),
    "first_token": Objective((FIRST_TOKEN,), "loss.weight", 16),
    "contrast": Objective((CONTRAST,), "loss.weight", 4),
    "contrast_token": Objective((CONTRAST, "loss.nega=0.5"), "loss.weight", 4),
    "unpaired_token": Objective(UNPAIRED, "loss.nega", 0.5, "start"),
    "unpaired_first_token": Objective((FIRST_TOKEN, *UNPAIRED), "loss.weight", 2, "start"),
}
MAX_COST = 0.03
ERROR_METRICS = ("first_error_probability", "unsupported")
SPAN_COLUMNS = ("first_error_probability", "error_probability", "unmarked_probability", "divergence_accuracy")
TEXT_COLUMNS = ("unsupported", "f1", "length")


class Trial(NamedTuple):
    name: str
    overrides: tuple[str, ...]
    run: RunDirectory
    metrics: dict[str, float | None]  # on validation data


def compute_ratio(trial: Trial, control: Trial, key: str) -> float:
    """Return 1 if the validation data cannot give the metric `key`."""
    value, control_value = trial.metrics.get(key), control.metrics.get(key)
    return value / control_value if control_value and value is not None else 1


def compute_errors(trial: Trial, control: Trial) -> float:
    return math.prod(compute_ratio(trial, control, key) for key in ERROR_METRICS)


def compute_cost(trial: Trial, control: Trial) -> float:
    """Return the relative loss of quality against `control`."""
    costs = [1 - compute_ratio(trial, control, "f1")]
    if control.metrics.get("first_error_probability") is not None:
        costs.append(compute_ratio(trial, control, "perplexity") - 1)
    if control.name == "start":
        costs.append(1 - compute_ratio(trial, control, "unmarked_probability"))
    return max(costs)


def propose_value(low: float, high: float, last_cost: float) -> float:
    """`low` is the largest value within `MAX_COST` so far, and `high` the smallest beyond it; 0 means none."""
    if low:
        return math.sqrt(low * high) or 2 * low
    return high * max(0.8 * MAX_COST / last_cost, 1 / 8)  # cost is about proportional to the value


@dataclass(frozen=True)
class Experiment:
    launcher: Launcher
    config: str
    overrides: list[str]
    weight_scale: float

    def complete_run(self, name: str, *overrides: str) -> RunDirectory:
        fixed = ["validation.at_start=false", "eval.base_model=false"]
        return self.launcher.complete_run(name, self.config, [*self.overrides, *fixed, *overrides])

    def run_trial(self, name: str, *overrides: str) -> Trial:
        run = self.complete_run(name, *overrides, "eval.splits=valid", "eval.max_examples=${validation.max_examples}")
        return Trial(name, overrides, run, read_json(run.metrics_path)["valid"])

    def tune_objective(self, name: str, control: Trial, start: tuple[str, ...], trial_count: int) -> list[Trial]:
        """Return the trials, best first: by errors among those within `MAX_COST`, then the others by cost."""
        overrides, key, value, _ = OBJECTIVES[name]
        value *= 1 if DPO in overrides else self.weight_scale  # DPO is already a mean over pairs
        trials, low, high = [], 0.0, 0.0
        for _ in range(trial_count):
            trials.append(self.run_trial(f"{name}-{value:g}", *start, *overrides, f"{key}={value:g}"))
            cost = compute_cost(trials[-1], control)
            low, high = (value, high) if cost <= MAX_COST else (low, value)
            value = float(f"{propose_value(low, high, cost):.2g}")
        return sorted(trials, key=lambda t: (max(compute_cost(t, control), MAX_COST), compute_errors(t, control)))


def format_tables(trials: dict[str, Trial], controls: dict[str, list[str]], scorer: Scorer) -> str:
    """Return a table per scored split, with each trial's differences from its `controls`."""
    systems = {name: load_run(trial.run, name, scorer) for name, trial in trials.items()}
    tables = []
    for split, scores in systems["sft"].scores.items():
        keys = scores.get_values().keys()
        checkers = [key for key in keys if key.startswith("flagged/")]
        columns = [key for key in (*SPAN_COLUMNS, "perplexity", *checkers, *TEXT_COLUMNS) if key in keys]
        rows = []
        for name, system in systems.items():
            rows.append([f"**{name}**", *map(format_number, map(system.scores[split].get_values().get, columns))])
            for control in controls.get(name, ()):
                results = compare_systems([systems[control], system]).results[split][name]
                changes = (result and result.difference for result in map(results.get, columns))
                rows.append([f"minus {control}", *map(format_difference_with_interval, changes)])
        table = format_compact_table(["", *(get_metric(key).label for key in columns)], rows)
        tables.append(f"## {split}\n\n{table}\n")
    return "\n".join(tables)


def split_names(text: str) -> list[str]:
    for name in set(names := text.split(",")) - set(OBJECTIVES):
        raise UserError(f"There is no objective {name}. {suggest_nearest(name, OBJECTIVES)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--config", required=True, help="names the model and the data")
    parser.add_argument("--only", type=split_names, default=list(OBJECTIVES), metavar="NAME,NAME")
    parser.add_argument("--trials", type=int, default=3, help="runs per objective")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the first weights, for sparse errors")
    parser.add_argument("--jobs", type=int, default=1, help=JOBS_HELP)
    parser.add_argument(
        "--test", type=split_names, default=[], metavar="NAME,NAME", help="score these on the test split"
    )
    arguments, overrides = parser.parse_known_args()
    names = list(dict.fromkeys(arguments.only + arguments.test))
    config, launcher = load_config(arguments.config, overrides), Launcher(arguments.directory, arguments.jobs)
    experiment = Experiment(launcher, arguments.config, overrides, arguments.scale)

    start = (f"base_model={arguments.directory / 'start/model'}", "dropout=0", *SFT)
    controls = {"start": experiment.run_trial("start", *SFT), "sft": experiment.run_trial("sft", *start)}
    if not any(controls["sft"].metrics.get(key) is not None for key in ERROR_METRICS):
        raise UserError("The validation split must have bad replies or knowledge.")

    def tune_objective(name: str) -> list[Trial]:
        return experiment.tune_objective(name, controls[OBJECTIVES[name].control], start, arguments.trials)

    tuned = dict(zip(names, launcher.map(tune_objective, names), strict=True))
    scorer = Scorer(config.spacy_model, config.wordnet)
    baselines = {trial.name: [OBJECTIVES[name].control] for name, trials in tuned.items() for trial in trials}
    text = format_tables(controls | {t.name: t for trials in tuned.values() for t in trials}, baselines, scorer)
    text += f"\nChosen: {', '.join(trials[0].name for trials in tuned.values())}.\n"
    write_text(arguments.directory / "validation.md", text)
    if chosen := {name: tuned[name][0] for name in arguments.test}:
        dpo = [chosen[name].name for name in ("dpo", "dpo_nll") if name in chosen]
        for name, trial in chosen.items():
            if OBJECTIVES[name].control == "sft" and trial.name not in dpo:
                baselines[trial.name] = ["sft", *dpo]
        control_names = dict.fromkeys(["sft", *(OBJECTIVES[name].control for name in chosen)])
        scored = {trial.name: trial for trial in [*map(controls.get, control_names), *chosen.values()]}
        launcher.map(lambda trial: experiment.complete_run(trial.name, *trial.overrides), scored.values())
        write_text(arguments.directory / "test.md", text := format_tables(scored, baselines, scorer))
    print(text)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
