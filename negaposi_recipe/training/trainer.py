"""The training loop. Everything but the step itself is a callback."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from negaposi_recipe.runs.state import TrainerState
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.training.loader import StepLoader
from negaposi_recipe.training.step_batch import Metrics
from negaposi_recipe.types import Negative


class Callback:
    """Hooks of the loop, called in the order of `Trainer.callbacks`."""

    def on_train_begin(self, trainer: Trainer) -> None: ...

    def on_step_begin(self, trainer: Trainer) -> None: ...

    def on_log(self, step: int, metrics: Metrics) -> None: ...

    def on_step_end(self, trainer: Trainer) -> None: ...

    def close(self) -> None:
        """Release resources. Called after the loop, also if it failed."""


@dataclass
class Trainer:
    engine: Engine
    loader: StepLoader
    state: TrainerState
    total_steps: int
    early_stopping_patience: int | None
    callbacks: Sequence[Callback]
    mined_negatives: dict[int, list[Negative]] = field(default_factory=dict)  # by example index
    next_mining_step: int = sys.maxsize  # batches from this step on cannot be built yet
    _pending_step: tuple[int, Callable[[], Metrics]] | None = None
    _start_time: float = 0.0  # of the oldest step that has not been logged

    @property
    def is_finished(self) -> bool:
        return self.state.is_finished(self.total_steps, self.early_stopping_patience)

    def train(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.loader.close)
            for callback in self.callbacks:
                stack.callback(callback.close)
                callback.on_train_begin(self)
            while not self.is_finished:
                self._run_step()
            self.flush_metrics()

    def _run_step(self) -> None:
        state, context = self.state, self.engine.context
        if self._pending_step is None:
            self._start_time = time.perf_counter()
        for callback in self.callbacks:
            callback.on_step_begin(self)
        batch = self.loader.get_batch(state.step, self.mined_negatives, min(self.next_mining_step, self.total_steps))
        wait_for_metrics = self.engine.train_step(batch, state.step + 1)
        state.example_count += len(self.loader.sampler.get_indices(state.step))
        state.note_counts = dict(sum(context.all_gather(batch.note_counts), Counter(state.note_counts)))
        state.step += 1
        self.flush_metrics()
        self._pending_step = state.step, wait_for_metrics
        if context.device.type != "cuda":  # a GPU's metrics are read a step late, so that it is never idle
            self.flush_metrics()
        for callback in self.callbacks:
            callback.on_step_end(self)

    def flush_metrics(self) -> None:
        """Wait for the last step and log it. Raise `UserError` if it diverged. Call this before using the weights."""
        if self._pending_step:
            (step, wait_for_metrics), self._pending_step = self._pending_step, None
            metrics, end_time = wait_for_metrics(), time.perf_counter()
            self.log_metrics(step, {"seconds": end_time - self._start_time, **metrics})
            self._start_time = end_time

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        for callback in self.callbacks:
            callback.on_log(step, metrics)
