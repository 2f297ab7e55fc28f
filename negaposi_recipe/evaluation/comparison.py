"""Compares runs and generation files: checks signatures, groups seeds, and tests each group against the first."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from negaposi_recipe.config.fields import convert_to_dict
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.metrics.definitions import list_metric_keys
from negaposi_recipe.metrics.rows import Row, read_rows
from negaposi_recipe.metrics.scorer import Scorer, Scores
from negaposi_recipe.metrics.statistics import Estimate, average_estimates, bootstrap_metrics
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.runs.resume_compatibility import get_weight_settings
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import compute_digest
from negaposi_recipe.utils.logging import log_info


@dataclass
class System:
    name: str
    rows: dict[str, list[Row]]  # by split
    scores: dict[str, Scores]
    settings_digest: str | None = None  # equal for runs that differ only in the seed
    seed: int | None = None

    def get_signature(self, splits: Sequence[str]) -> dict[str, Any]:
        """Return the scorer's signature, with the test set hashes of each of `splits`."""
        signatures = [self.scores[split].signature for split in splits]
        shared = {key: value for signature in signatures for key, value in signature.items() if key != "test_set"}
        return shared | {"test_sets": {split: s["test_set"] for split, s in zip(splits, signatures, strict=True)}}


class Result(NamedTuple):
    estimate: Estimate  # the mean over seeds
    seed_sd: float | None
    difference: Estimate | None  # from the first group


@dataclass
class Comparison:
    groups: dict[str, list[System]]
    results: dict[str, dict[str, dict[str, Result]]]  # split, group, metric

    @property
    def systems(self) -> list[System]:
        return [system for group in self.groups.values() for system in group]

    def list_metric_keys(self) -> list[str]:
        return list_metric_keys(
            key for groups in self.results.values() for results in groups.values() for key in results
        )


def load_run(run: RunDirectory, name: str, scorer: Scorer, rescore: bool = False) -> System:
    rows = {split: read_rows(run.get_generations_path(split)) for split in run.get_scored_splits()}
    stored = {split: None if rescore else Scores.load(run.get_scores_path(split), rows[split]) for split in rows}
    scores = {split: stored[split] or scorer(rows[split]) for split in rows}
    config, state = run.read_config(), run.read_state()
    if not state.fingerprints:  # a model from elsewhere
        return System(name, rows, scores)
    if state.is_training:
        return System(f"{name} at step {state.exported_step}", rows, scores, seed=config.seed)
    settings = get_weight_settings(config) | convert_to_dict(config.eval) | {"seed": None}
    # The data's fingerprint depends on the seed through the corruptions, so use its source instead.
    inputs = [
        state.source_digest or config.dataset.source,
        asdict(ReadOptions.from_config(config)),
        [config.dataset.truncate_knowledge, config.chat_template],
        config.epochs,
        config.max_steps,
        asdict(state.fingerprints) | {"data": 0, "validation_data": 0},
    ]
    settings_digest = compute_digest([sorted((key, str(value)) for key, value in settings.items()), inputs])
    return System(name, rows, scores, settings_digest, config.seed)


def load_systems(paths: Sequence[Path], scorer: Scorer, rescore: bool = False) -> list[System]:
    base_names = [path.resolve().name for path in paths]
    names = [name if base_names.count(name) == 1 else str(path) for name, path in zip(base_names, paths, strict=True)]
    pairs = list(zip(paths, names, strict=True))
    runs = {path: load_run(RunDirectory(path), name, scorer, rescore) for path, name in pairs if path.is_dir()}
    known_splits = [item for run in runs.values() for item in run.rows.items()]
    files: dict[Path, tuple[str, list[Row]]] = {}
    for path in (path for path in paths if path not in runs):
        known_splits.append(files.setdefault(path, _align_rows(read_rows(path), known_splits)))
    systems = []
    for path, name in pairs:
        if path in runs:
            systems.append(runs[path])
            continue
        split, rows = files[path]
        for _, others in known_splits:
            rows = _fill_missing_prompts(rows, others)
        systems.append(System(name, {split: rows}, {split: scorer(rows)}))
    return systems


def _fill_missing_prompts(rows: list[Row], others: list[Row]) -> list[Row]:
    """Copy missing prompts from `others`. Without them, entities in the prompt would count as unsupported."""
    if [row.reference for row in rows] != [row.reference for row in others]:
        return rows
    return [row._replace(prompt=row.prompt or other.prompt) for row, other in zip(rows, others, strict=True)]


def _align_rows(rows: list[Row], known_splits: list[tuple[str, list[Row]]]) -> tuple[str, list[Row]]:
    """Return the split name and the row order of a known system with the same turns as `rows`."""
    for split, others in known_splits:
        for key in (lambda row: (row.id, row.reference)), (lambda row: row.reference):
            by_key = {key(row): row for row in rows}
            if len(by_key) == len(rows) and Counter(map(key, rows)) == Counter(map(key, others)):
                return split, [by_key[key(row)] for row in others]
        if [row.reference for row in rows] == [row.reference for row in others]:
            return split, rows
    return known_splits[0][0] if known_splits else "test", rows


def _check_signatures(systems: Sequence[System], split: str) -> None:
    first = systems[0]
    knowledge = {system.scores[split].signature["test_set"]["knowledge"] for system in systems} - {None}
    for system in systems[1:]:
        actual, other = first.scores[split].signature, system.scores[split].signature
        if actual["test_set"]["references"] != other["test_set"]["references"] or len(knowledge) > 1:
            raise UserError(
                f"{first.name} and {system.name} were not scored on the same {split} set "
                f"({len(first.rows[split]):,} and {len(system.rows[split]):,} turns; "
                "the references, their order or the knowledge differ).\n"
                + (
                    "A single file is split by the seed: train with the same dataset.split_seed."
                    if None not in (first.seed, system.seed) and first.seed != system.seed
                    else "Score them on the same data with `negaposi evaluate`."
                )
            )
        if changed := [
            f"{k} {actual[k]} and {other.get(k)}" for k in actual if k != "test_set" and actual[k] != other.get(k)
        ]:
            raise UserError(
                f"{first.name} and {system.name} have different signatures: {'; '.join(changed)}.\n"
                "Add --rescore to score all of them again."
            )


def _group_seeds(systems: Sequence[System]) -> dict[str, list[System]]:
    groups: list[list[System]] = []
    for system in systems:
        for group in groups:
            if (
                system.settings_digest
                and system.settings_digest == group[0].settings_digest
                and all(system.seed != s.seed for s in group)
            ):
                group.append(system)
                break
        else:
            groups.append([system])
    named: dict[str, list[System]] = {}
    for group in groups:
        name = group[0].name + (f" ({len(group)} seeds)" if len(group) > 1 else "")
        named[f"{name} #{len(named) + 1}" if name in named else name] = group
    return named


def compare_systems(systems: Sequence[System]) -> Comparison:
    splits = [split for split in systems[0].rows if all(split in system.rows for system in systems)]
    if not splits:
        raise UserError("These have no split in common. Score them on the same data with `negaposi evaluate`.")
    if missing_splits := sorted({split for system in systems for split in system.rows} - set(splits)):
        log_info(f"Splits omitted because not every system has them: {', '.join(missing_splits)}.")
    comparison = Comparison(_group_seeds(systems), {})
    for split in splits:
        _check_signatures(systems, split)
        ids = max(([row.dialogue_id for row in system.rows[split]] for system in systems), key=any)
        estimates = iter(bootstrap_metrics([system.scores[split].numbers for system in comparison.systems], ids))
        results = comparison.results[split] = {}
        for name, group in comparison.groups.items():
            first: dict[str, Result] = next(iter(results.values()), {})
            seeds = [next(estimates) for _ in group]
            results[name] = {}
            pairs = zip(group[0].rows[split], systems[0].rows[split], strict=True)
            same_tokenizer = all(actual.reference_tokens == other.reference_tokens for actual, other in pairs)
            for metric in (metric for metric in seeds[0] if all(metric in seed for seed in seeds)):
                overall = average_estimates([seed[metric] for seed in seeds])
                seed_sd = statistics.stdev(seed[metric].value for seed in seeds) if len(seeds) > 1 else None
                comparable = metric in first and (metric != "perplexity" or same_tokenizer)
                difference = overall.subtract(first[metric].estimate) if comparable else None
                results[name][metric] = Result(overall, seed_sd, difference)
    return comparison
