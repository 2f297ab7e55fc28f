"""The torchtune recipe: assembles the data, the trainer and the evaluation of one run."""

import gc
from typing import Any

from torchtune.recipe_interfaces import FTRecipeInterface

from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.builder import build_dataset, describe_corpus
from negaposi_recipe.data.checkers import build_checker
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.evaluation.span_metrics import compute_span_means
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.models.adapter_export import export_adapter
from negaposi_recipe.models.hub import compute_model_fingerprint, has_weights, model_folder
from negaposi_recipe.models.loading import export_model
from negaposi_recipe.models.lora import merge_adapters
from negaposi_recipe.objectives import build_objective
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.runs.resume_compatibility import check_fingerprints_match, check_settings_match
from negaposi_recipe.runs.state import Fingerprints, RunState, TrainerState
from negaposi_recipe.training.acceleration import resolve_worker_count
from negaposi_recipe.training.callbacks import CheckpointCallback, LoggingCallback, ValidationCallback
from negaposi_recipe.training.checkpoints import CheckpointStore
from negaposi_recipe.training.checks import check_data, check_settings, check_vocabulary
from negaposi_recipe.training.defaults import inherit_stored_choices, resolve_data_defaults, resolve_defaults
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.training.loader import StepLoader
from negaposi_recipe.training.mining import MiningCallback
from negaposi_recipe.training.sampler import DistributedBatchSampler, group_by_prefix
from negaposi_recipe.training.signals import StopRequest
from negaposi_recipe.training.trainer import Callback, Trainer
from negaposi_recipe.utils.device import configure_allocator, resolve_device
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import log_info
lazy from negaposi_recipe.evaluation.evaluator import evaluate_run
lazy from negaposi_recipe.reporting.summary import publish_results

SHORT_RUN_STEPS = 20


class NegaPosiRecipe(FTRecipeInterface):
    def __init__(self, config: Config) -> None:
        configure_allocator()
        self.config = config
        self.context = DistributedContext(resolve_device(config.device))
        self.run = RunDirectory(config.output_dir)
        self.checkpoints = CheckpointStore(self.run.path / "checkpoints", config.keep_checkpoints)
        self.state = TrainerState()

    def setup(self, **_: Any) -> None:
        """Validate the config, the data and any stored run, before anything is written."""
        config, context = self.config, self.context
        check_settings(config, context.world_size)
        if context.is_main_process:
            self.run.acquire_lock()
        context.barrier()
        stored = self.run.read_state() if self.run.exists else RunState()
        is_resuming = bool(self.checkpoints.list_steps()) or stored.exported_step is not None
        self.model_directory, self.automatic_precision = model_folder(config.base_model), config.precision == "auto"
        if is_resuming:
            config = inherit_stored_choices(config, self.run.read_config(), stored.automatic_precision)
        config = self.config = resolve_defaults(config, self.model_directory, context.device)
        if is_resuming:
            check_settings_match(config, self.run.read_config())
        self._setup_data()
        if is_resuming and stored.fingerprints:
            check_fingerprints_match(config.output_dir, self.fingerprints, stored.fingerprints)
            self.load_checkpoint()
        for name in config.eval.checkers:  # fail now, not after training
            build_checker(name, config.spacy_model, self.dataset.examples, key="eval.checkers")
        self.scorer = Scorer(config.spacy_model, config.wordnet)
        if (
            context.is_main_process
            and config.eval.max_examples != 0
            and self.dataset.corpus.get_evaluation_splits(config.eval.splits)
        ):
            self.scorer.log_missing_resources()

    def _setup_data(self) -> None:
        self.dataset = build_dataset(self.config, self.model_directory)
        config = self.config = resolve_data_defaults(self.config, self.dataset)
        objective = build_objective(config.loss)
        requirements = objective.requirements
        self.validation = self.dataset.get_validation_dataset(config.validation.max_examples)
        check_data(config, self.dataset, objective)
        check_vocabulary(self.dataset.tokenizer, self.model_directory)
        self.mining = None
        if config.mining.samples and requirements.negatives:
            self.mining = MiningCallback(
                config.mining, self.dataset, requirements, config.spacy_model, config.seed, self.context.device
            )
        total_batch = config.batch_size * config.gradient_accumulation_steps * self.context.world_size
        groups = (
            group_by_prefix(self.dataset.examples)
            if config.group_by_prefix
            else [[i] for i in range(len(self.dataset))]
        )
        self.sampler = DistributedBatchSampler(groups, config.seed, total_batch, self.context)
        self.total_steps = config.max_steps or config.epochs * self.sampler.steps_per_epoch
        self.fingerprints = Fingerprints(
            data=self.dataset.compute_fingerprint(),
            validation_data=self.validation.compute_fingerprint() if config.validation.selects_weights else None,
            checker=self.mining.compute_fingerprint() if self.mining else None,
            base_model=compute_model_fingerprint(self.model_directory),
            total_batch=total_batch,
            schedule_steps=self.total_steps if config.lr_scheduler else None,
        )

    def load_checkpoint(self, **_: Any) -> None:
        """Read the trainer state only. `CheckpointCallback` reads the tensors if training remains."""
        stored = self.run.read_state()
        if steps := self.checkpoints.list_steps():
            self.state = TrainerState(**self.checkpoints.load(steps[-1], mmap=True)["trainer_state"])
        if (stored.exported_step or 0) > self.state.step:  # the user deleted the last checkpoint
            earlier, self.state = self.state, stored.trainer_state
            if not self._is_exported() and self.state.step <= self.total_steps:
                if not steps:
                    raise UserError(
                        f"Cannot resume output_dir={self.run.path}: no checkpoint for step {self.state.step}. "
                        "Choose another output_dir."
                    )
                self.state = earlier
        if self.state.step > self.total_steps:
            raise UserError(
                f"output_dir={self.run.path} is at step {self.state.step}, past the requested {self.total_steps}. "
                "Raise epochs or max_steps, or choose another output_dir."
            )

    def _is_exported(self) -> bool:
        is_finished = self.state.is_finished(self.total_steps, self.config.validation.patience)
        return (
            is_finished
            and has_weights(self.run.model_directory)
            and self.run.read_state().exported_step == self.state.step
        )

    def train(self, **_: Any) -> None:
        config, context, state = self.config, self.context, self.state
        if self._is_exported():
            log_info(f"{self.run.path} has finished training, at step {state.step}.")
            if context.is_main_process and self.run.read_state().is_training:
                self.run.cancel_training(config)
            context.barrier()
            return
        engine = Engine(
            config, self.model_directory, context, self.total_steps, state.step, self.dataset.tokenizer.end_of_turn
        )
        log_info(describe_corpus(self.dataset.corpus))
        log_info(
            f"Training {config.base_model} on {context.device.type} in {config.precision} "
            f"for {self.total_steps} step{'' if self.total_steps == 1 else 's'}. "
            f"Total batch: {self.sampler.total_batch} = {config.batch_size} per process x {context.world_size} "
            f"x {config.gradient_accumulation_steps} accumulated."
        )
        if not config.max_steps and self.total_steps < SHORT_RUN_STEPS:
            log_info(f"Fewer than {SHORT_RUN_STEPS} steps change a model little. Raise epochs, or add records.")
        with StopRequest() as stop_request:
            callbacks = self._build_callbacks(engine, stop_request)
            loader = StepLoader(
                self.dataset, self.sampler, engine.collate, resolve_worker_count(config, context.device)
            )
            Trainer(engine, loader, state, self.total_steps, config.validation.patience, callbacks).train()
        if state.step < self.total_steps:
            log_info(f"Stopped early at step {state.step}: the validation loss was lowest at step {state.best_step}.")
        for note, count in state.note_counts.items():
            share = count / state.example_count
            log_info(f"Of {state.example_count:,} examples trained on, {count:,} ({share:.0%}): {note}.")
        self.save_checkpoint(engine=engine)
        del engine, callbacks  # free the memory for generation
        gc.collect()

    def _build_callbacks(self, engine: Engine, stop_request: StopRequest) -> list[Callback]:
        config, context = self.config, self.context
        callbacks: list[Callback] = [self.mining] if self.mining else []
        context.barrier()
        if context.is_main_process:
            self.run.begin_training(
                config, self.state.step, self.fingerprints, self.dataset.corpus, self.automatic_precision
            )
            callbacks.append(LoggingCallback(self.run, config))
        if self.validation:
            batch = engine.collate_validation(self.validation[context.rank :: context.world_size])
            callbacks.append(
                ValidationCallback(
                    config.validation, batch, self.checkpoints, lambda model: compute_span_means(model, self.validation)
                )
            )
        return [*callbacks, CheckpointCallback(self.checkpoints, config.save_every_n_steps, stop_request)]

    def save_checkpoint(self, engine: Engine, **_: Any) -> None:
        """Export the final weights to `model/`, and any adapter to `adapter/`."""
        config, run, tokenizer = self.config, self.run, self.dataset.tokenizer
        if config.validation.keep_best and self.state.best_step is not None:
            log_info(f"Keeping the weights of step {self.state.best_step}, whose validation loss was lowest.")
            engine.load_weights(self.checkpoints.load(self.state.best_step, "best")["weights"])
        weights = engine.gather_weights()
        if self.context.is_main_process:
            run.clear_scores()
            if config.lora.rank:
                export_adapter(
                    config, engine.model, weights, self.model_directory, tokenizer.save_pretrained, run.path / "adapter"
                )
                weights = merge_adapters(engine.model, weights, config.lora, config.eval.precision)
            export_model(config, self.model_directory, weights, tokenizer.save_pretrained, run.model_directory)
            run.record_export(self.state, tokenizer.history_turns)
            self.checkpoints.remove_stale(self.state.best_step, keep_count=1)
        self.context.barrier()
        size = sum(path.stat().st_size for path in self.checkpoints.directory.glob("*.pt"))
        log_info(
            f"The model is in {run.model_directory}. {self.checkpoints.directory} has {size / 2**20:,.0f} MiB; "
            "it is needed only to train further."
        )

    def evaluate(self) -> None:
        if results := evaluate_run(self.config, self.run, self.dataset, self.scorer, self.context):
            publish_results(self.run, *results)

    def cleanup(self, **_: Any) -> None:
        self.run.release_lock()
        self.context.close()


def run_recipe(config: Config) -> None:
    """Run whatever training and evaluation remains for `config.output_dir`."""
    recipe = NegaPosiRecipe(config)
    try:
        recipe.setup()
        recipe.train()
        recipe.evaluate()
    finally:
        recipe.cleanup()
