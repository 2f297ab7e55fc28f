"""Callbacks for logging, validation and checkpointing."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from negaposi_recipe.config.instantiation import instantiate_component
from negaposi_recipe.config.loader import convert_to_omegaconf
from negaposi_recipe.config.schema import Config, ValidationConfig
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.training.checkpoints import CheckpointStore
from negaposi_recipe.training.signals import StopRequest
from negaposi_recipe.training.step_batch import Metrics, StepBatch
from negaposi_recipe.training.trainer import Callback, Trainer
from negaposi_recipe.types import Negative
from negaposi_recipe.utils.logging import log_info, track_progress

SAVE_INTERVAL_SECONDS = 300  # unless save_every_n_steps is set


class LoggingCallback(Callback):
    """Writes `log.jsonl`, the `metric_logger` and the progress bar. Only the main process uses it."""

    def __init__(self, run: RunDirectory, config: Config) -> None:
        self.run = run
        self.logger: Any = config.metric_logger and instantiate_component(
            config.metric_logger, "metric_logger", log_dir=str(run.path / "logs")
        )
        if self.logger:
            self.logger.log_config(convert_to_omegaconf(config))

    def on_train_begin(self, trainer: Trainer) -> None:
        self.bar = track_progress(None, "Training", total=trainer.total_steps, initial=trainer.state.step, unit="step")

    def on_log(self, step: int, metrics: Metrics) -> None:
        self.run.append_log({"step": step, **metrics})
        if self.logger:
            self.logger.log_dict({key: value for key, value in metrics.items() if value is not None}, step)
        if "loss" in metrics:
            with contextlib.suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and the step must still be saved
                self.bar.set_postfix(loss=metrics["loss"], refresh=False)
                self.bar.update()

    def close(self) -> None:
        if self.logger:
            self.logger.close()
        self.bar.close()


class ValidationCallback(Callback):
    """Logs validation metrics and tracks the lowest loss, for early stopping and `validation.keep_best`."""

    def __init__(
        self,
        config: ValidationConfig,
        batch: StepBatch,
        checkpoints: CheckpointStore,
        compute_metrics: Callable[[Backbone], Metrics],
    ) -> None:
        """`compute_metrics` gives further metrics of the model, on every rank."""
        self.config, self.batch, self.checkpoints, self.compute_metrics = config, batch, checkpoints, compute_metrics

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.state.step == 0 and self.config.at_start:
            self._run_validation(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.state.step % self.config.every_n_steps == 0 or trainer.state.step == trainer.total_steps:
            self._run_validation(trainer)

    def _run_validation(self, trainer: Trainer) -> None:
        engine, state = trainer.engine, trainer.state
        trainer.flush_metrics()
        metrics = engine.compute_validation_metrics(self.batch, self.compute_metrics)
        trainer.log_metrics(state.step, {f"valid_{key}": value for key, value in metrics.items()})
        state.validations_since_best += 1
        if (loss := metrics["loss"]) is not None and loss < state.best_loss:
            state.best_step, state.best_loss, state.validations_since_best = state.step, loss, 0
            if self.config.keep_best:
                weights = engine.gather_trainable_weights()
                if engine.context.is_main_process:
                    self.checkpoints.save(state.step, {"weights": weights}, "best")


class CheckpointCallback(Callback):
    """Restores the checkpoint of the trainer's step. Saves periodically, at the end, and before exiting on a signal."""

    def __init__(self, checkpoints: CheckpointStore, every_n_steps: int | None, stop_request: StopRequest) -> None:
        self.checkpoints, self.every_n_steps, self.stop_request = checkpoints, every_n_steps, stop_request

    def on_train_begin(self, trainer: Trainer) -> None:
        if step := trainer.state.step:
            stored = self.checkpoints.load(step, mmap=trainer.engine.sharded)
            trainer.engine.load_state_dict(stored)
            trainer.mined_negatives = {
                i: [Negative(*item) for item in items] for i, items in stored["mined_negatives"].items()
            }
            log_info(f"Resuming from step {step}.")
        self.save_time = time.monotonic()

    def on_step_end(self, trainer: Trainer) -> None:
        context, step = trainer.engine.context, trainer.state.step
        is_due = (
            step % self.every_n_steps == 0
            if self.every_n_steps
            else time.monotonic() - self.save_time > SAVE_INTERVAL_SECONDS
        )
        if not any(context.all_gather(is_due or self.stop_request.signal or trainer.is_finished)):
            return
        self._save_checkpoint(trainer)
        if signal_number := max(context.all_gather(self.stop_request.signal)):  # one may have arrived during the save
            log_info(f"\nSaved step {step}. Run the same command to resume.")
            sys.exit(128 + signal_number)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        trainer.flush_metrics()
        state, stored = trainer.state, trainer.engine.state_dict()
        if trainer.engine.context.is_main_process:
            mined = {index: list(map(tuple, negatives)) for index, negatives in trainer.mined_negatives.items()}
            self.checkpoints.save(state.step, {**stored, "trainer_state": asdict(state), "mined_negatives": mined})
            self.checkpoints.remove_stale(state.best_step)
        trainer.engine.context.barrier()
        self.save_time = time.monotonic()
