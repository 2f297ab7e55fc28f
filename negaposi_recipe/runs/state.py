"""The typed contents of `run.json`."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from negaposi_recipe.version import VERSION


@dataclass
class TrainerState:
    """Training progress, also stored in each checkpoint."""

    step: int = 0
    best_step: int | None = None
    best_loss: float = sys.float_info.max
    validations_since_best: int = 0
    example_count: int = 0
    note_counts: dict[str, int] = field(default_factory=dict)

    def is_finished(self, total_steps: int, early_stopping_patience: int | None) -> bool:
        return self.step >= total_steps or self.validations_since_best >= (early_stopping_patience or math.inf)


@dataclass(frozen=True)
class Fingerprints:
    """Inputs that determine the weights, identified by content. A run resumes only if all are unchanged."""

    data: str
    validation_data: str | None
    checker: str | None
    base_model: str
    total_batch: int
    schedule_steps: int | None


@dataclass(frozen=True)
class RunState:
    package_version: str = VERSION
    is_training: bool = False  # running or interrupted; any model and scores belong to an earlier step
    fingerprints: Fingerprints | None = None
    automatic_precision: bool = False
    opendialkg_format: str | None = None
    split_digest: str | None = None
    source_digest: str | None = None
    exported_step: int | None = None
    trainer_state: TrainerState = field(default_factory=TrainerState)  # at `exported_step`
    history_turns: int | None = None
    generation_digests: dict[str, str | None] = field(default_factory=dict)  # of each split's generation inputs
    scored_step: int | None = None
    scored_splits: list[str] = field(default_factory=list)
    sampled_step: int | None = None  # of samples.json
    source_run: str | None = None  # for the output of `negaposi evaluate`

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fingerprints = values.get("fingerprints") and Fingerprints(**values["fingerprints"])
        values = {**values, "fingerprints": fingerprints, "trainer_state": TrainerState(**values["trainer_state"])}
        return cls(**values)
