"""A run directory: its lock, its files and every write to `run.json`. This module does not import torch."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from negaposi_recipe.config.fields import convert_to_dict
from negaposi_recipe.config.loader import format_yaml, load_config
from negaposi_recipe.config.schema import Config
from negaposi_recipe.runs.migration import FORMAT_VERSION, get_config_overrides, migrate_run_state
from negaposi_recipe.runs.state import Fingerprints, RunState, TrainerState
from negaposi_recipe.types import Corpus
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_json, read_text, remove_path, write_json, write_jsonl, write_text
from negaposi_recipe.utils.logging import log_info

_EARLY_FILES = re.compile(r"\.lock|\.run\.json\.partial|\.?dataset-[0-9a-f]{16}.*")  # may exist before run.json


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.model_directory = self.path / "model"
        self.config_path, self.metrics_path = self.path / "config.yaml", self.path / "metrics.json"
        self.samples_path, self.report_path = self.path / "samples.json", self.path / "report.html"
        self._state_path, self._log_path = self.path / "run.json", self.path / "log.jsonl"
        self._lock = FileLock(self.path / ".lock")

    @property
    def exists(self) -> bool:
        return self._state_path.exists()

    @property
    def base_run(self) -> RunDirectory:
        """The generations and scores of the base model."""
        return RunDirectory(self.path / "base")

    def get_generations_path(self, split: str) -> Path:
        return self.path / "generations" / f"{split}.jsonl"

    def get_scores_path(self, split: str) -> Path:
        return self.path / "scores" / f"{split}.json"

    def get_dataset_path(self, digest: str, suffix: str) -> Path:
        """Return where records given in Python are stored."""
        return self.path / f"dataset-{digest}{suffix}"

    def check_writable(self) -> None:
        contents = [path for path in self.path.glob("*") if not _EARLY_FILES.fullmatch(path.name)]
        if self.path.is_file() or (contents and not self.exists):
            raise UserError(f"{self.path} is not empty and is not a run directory. Choose a new or empty output_dir.")

    def acquire_lock(self) -> None:
        """Create and lock the directory. The operating system releases the lock if the process dies."""
        self.check_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"Another process is using {self.path}. Wait for it, or choose another output_dir."
            ) from None

    def release_lock(self) -> None:
        self._lock.release()

    def read_state(self) -> RunState:
        if not self.exists:
            raise UserError(f"{self.path} is not a run directory: it has no run.json.")
        return RunState.from_dict(migrate_run_state(read_json(self._state_path), self._state_path))

    def _update_state(self, **changes: Any) -> None:
        state = dataclasses.replace(self.read_state() if self.exists else RunState(), **changes)
        write_json(self._state_path, {"format_version": FORMAT_VERSION, **asdict(state)})

    def read_config(self, overrides: Sequence[str] = ()) -> Config:
        self.read_state()
        return load_config(str(self.config_path), [*get_config_overrides(self.config_path), *overrides])

    def write_config(self, config: Config) -> None:
        write_text(self.config_path, format_yaml(convert_to_dict(config)))

    def append_log(self, line: dict[str, Any]) -> None:
        with self._log_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        # Text after the last newline is a partial line from a killed process.
        lines = read_text(self._log_path).split("\n")[:-1] if self._log_path.exists() else []
        records = []
        for number, line in enumerate(lines, 1):
            try:
                records.append({"step": int((record := json.loads(line))["step"]), **record})
            except ValueError, KeyError, TypeError:
                log_info(f"{self._log_path}, line {number}: not a log record. It is ignored.")
        return records

    def begin_training(
        self, config: Config, step: int, fingerprints: Fingerprints, corpus: Corpus, automatic_precision: bool
    ) -> None:
        """Start or resume at `step`. Log lines of later steps are removed, because those steps run again."""
        self._update_state(
            is_training=True,
            fingerprints=fingerprints,
            automatic_precision=automatic_precision,
            opendialkg_format=corpus.opendialkg_format,
            split_digest=corpus.split_digest,
            source_digest=corpus.source_digest,
        )
        self.write_config(config)
        write_jsonl(self._log_path, [line for line in self.read_log() if step and line["step"] <= step])

    def cancel_training(self, config: Config) -> None:
        """Revert an interrupted extension of a finished run to the length in `config`."""
        self.write_config(config)
        self._update_state(is_training=False)

    def begin_evaluation(self, source: RunDirectory | None, opendialkg_format: str | None) -> None:
        """Initialize this directory for separate scores of the run `source`, or of a model from elsewhere."""
        state = source.read_state() if source else RunState(exported_step=0)
        self._update_state(
            source_run=str(source.path) if source else None,
            opendialkg_format=opendialkg_format,
            exported_step=state.exported_step,
            fingerprints=state.fingerprints,
            source_digest=state.source_digest,
            is_training=state.is_training,
        )

    def clear_scores(self) -> None:
        """Delete all results of the exported model, before it is replaced."""
        self._update_state(generation_digests={}, scored_step=None, scored_splits=[], sampled_step=None)
        for path in (
            self.metrics_path,
            self.report_path,
            self.samples_path,
            self.path / "generations",
            self.path / "scores",
        ):
            remove_path(path)

    def record_export(self, state: TrainerState, history_turns: int | None = None) -> None:
        self._update_state(
            is_training=False, exported_step=state.step, trainer_state=state, history_turns=history_turns
        )

    def write_generations(self, split: str, records: Iterable[dict[str, Any]], digest: str) -> None:
        """Replace the generations of `split`. `digest` identifies their inputs, and is stored only after them."""
        digests = self.read_state().generation_digests
        self._update_state(generation_digests=digests | {split: None}, scored_step=None, scored_splits=[])
        write_jsonl(self.get_generations_path(split), records)
        self._update_state(generation_digests=digests | {split: digest})

    def write_metrics(self, config: Config, metrics: dict[str, Any], signature: dict[str, Any]) -> None:
        write_json(self.metrics_path, {**metrics, "signature": signature, "format_version": FORMAT_VERSION})
        self.write_config(config)
        self._update_state(scored_step=self.read_state().exported_step, scored_splits=list(metrics))

    def write_samples(self, samples: list[dict[str, Any]]) -> None:
        write_json(self.samples_path, samples, indent=None)
        self._update_state(sampled_step=self.read_state().exported_step)

    def get_scored_splits(self) -> list[str]:
        state = self.read_state()
        if not self.metrics_path.exists() or state.scored_step != state.exported_step:
            raise UserError(f"{self.path} has not been scored yet. Run its training command again to finish it.")
        return state.scored_splits
