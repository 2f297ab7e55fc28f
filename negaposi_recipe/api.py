"""`train`: the recipe as a Python function."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.readers.arrow import list_python_rows
from negaposi_recipe.data.sources import normalize_split_name
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import (
    compute_digest,
    get_cache_directory,
    read_json,
    read_text,
    remove_path,
    write_jsonl,
)
lazy from negaposi_recipe.recipe import run_recipe

Records = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class TrainingResult:
    """A finished run."""

    output_directory: Path
    model_directory: Path  # for transformers' `from_pretrained`
    metrics: dict[str, dict[str, float | None]]  # by split, then by metric


def train(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    dataset: Records | Mapping[str, Records] | None = None,
) -> TrainingResult:
    """Run the recipe in this process, as `tune run negaposi_recipe` does. The same call resumes an interrupted run.

    Args:
        config: A name from `negaposi ls`, or the path of a YAML file.
        overrides: Config values by dotted key, such as `{"optimizer.lr": 1e-5}`.
        dataset: In place of `dataset.source`: a list of records or a `datasets.Dataset`, which is split like a single
            file; or a mapping from split names to those. A copy is stored in the run directory.

    Raises:
        UserError: If the config or the data is invalid.
    """
    arguments = [f"{key}={_format_value(key, value)}" for key, value in (overrides or {}).items()]
    run = RunDirectory(load_config(str(config), arguments).output_dir)
    with ExitStack() as stack:
        if dataset is not None:
            arguments.append(f"dataset.source={stack.enter_context(_store_dataset(dataset, run))}")
        run_recipe(load_config(str(config), arguments))
    metrics = read_json(run.metrics_path) if run.metrics_path.exists() else {}
    return TrainingResult(
        run.path, run.model_directory, {split: metrics[split] for split in run.read_state().scored_splits}
    )


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, str | Path):
        return str(value)
    try:
        return json.dumps(value)
    except TypeError:
        raise UserError(
            f"{key} must be a YAML value, got {value!r}. Give a function or class by its dotted path."
        ) from None


@contextmanager
def _store_dataset(dataset: Any, run: RunDirectory) -> Iterator[Path]:
    """Write the records under a name that depends on their content, so that other data never replaces a run's own."""
    is_split = isinstance(dataset, Mapping)
    if is_split and any(normalize_split_name(str(name)) is None for name in dataset):
        raise UserError(
            f"dataset must map train, valid or test* to records; its keys are {', '.join(map(str, dataset))}."
        )
    splits = {
        name: [row for _, row in list_python_rows(records, name)]
        for name, records in (dataset if is_split else {"dataset": dataset}).items()
    }
    try:
        path = run.get_dataset_path(compute_digest([splits]), "" if is_split else ".jsonl")
    except TypeError as error:
        raise UserError(f"dataset must contain only JSON values: {error}.") from None
    run.check_writable()
    is_new = not path.exists()
    with FileLock(get_cache_directory() / "dataset.lock"):  # other ranks write the same files
        for name, records in splits.items():
            if not (file := path / f"{name}.jsonl" if is_split else path).exists():
                write_jsonl(file, records)
    try:
        yield path
    except UserError:
        if is_new and not (run.config_path.exists() and path.name in read_text(run.config_path)):
            remove_path(path)
        raise
