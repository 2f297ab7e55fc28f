"""Generates and scores replies after training. Stored results that are still valid are reused."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.checkers import build_checker, run_checker
from negaposi_recipe.data.grouping import find_train_overlap
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.evaluation.comparison import System
from negaposi_recipe.evaluation.samples import add_probabilities, select_samples
from negaposi_recipe.evaluation.span_metrics import compute_span_sums
from negaposi_recipe.generation.fallback import build_generator
from negaposi_recipe.generation.replies import generate_replies
from negaposi_recipe.metrics.rows import read_rows
from negaposi_recipe.metrics.scorer import Scorer, Scores
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.models.loading import load_for_generation
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.runs.state import TrainerState
from negaposi_recipe.types import Example, get_hashed_fields, sample_examples
from negaposi_recipe.utils.filesystem import compute_digest

ModelLoader = Callable[[], Backbone]


class Evaluator:
    def __init__(
        self,
        config: Config,
        splits: dict[str, list[Example]],
        tokenizer: ChatTokenizer,
        scorer: Scorer,
        context: DistributedContext,
        train: Sequence[Example] | None = None,
    ) -> None:
        """`train` is the model's training data, if known, whose overlap with `splits` is counted."""
        self.train = train
        self.config, self.tokenizer, self.scorer, self.context = config, tokenizer, scorer, context
        sampled = {name: sample_examples(split, config.eval.max_examples) for name, split in splits.items()}
        self.splits = {name: examples for name, examples in sampled.items() if examples}

    def generate_splits(self, run: RunDirectory, model_directory: Path, samples: Sequence[dict[str, Any]] = ()) -> None:
        """Write the generations of the trained and base models, and add their probabilities to `samples`."""
        for stage, get_directory, output in (
            ("after", lambda: model_directory, run),
            ("before", lambda: model_folder(self.config.base_model), self._get_base_run(run)),
        ):
            get_model = self._make_model_loader(get_directory)  # at most one model is in memory
            if output:
                self._write_generations(get_model, output)
            if samples:
                add_probabilities(samples, get_model(), stage)

    def score_splits(self, run: RunDirectory, rescore: bool = False) -> tuple[System, System | None]:
        """Write `metrics.json`. Return the results of the trained model and, if it was evaluated, the base model."""
        base_run = self._get_base_run(run)
        base = self._score_run(base_run, "before training", rescore) if base_run else None
        return self._score_run(run, run.path.resolve().name, rescore), base

    def _get_base_run(self, run: RunDirectory) -> RunDirectory | None:
        return run.base_run if self.config.eval.base_model and run.base_run.exists else None

    def _make_model_loader(self, get_directory: Callable[[], Path]) -> ModelLoader:
        return functools.cache(lambda: load_for_generation(self.config, get_directory(), self.context.device))

    def _write_generations(self, get_model: ModelLoader, run: RunDirectory) -> None:
        """Generate on all ranks and write on the main process."""
        config, context, world_size = self.config.eval, self.context, self.context.world_size
        for split, examples in self.splits.items():
            state = run.read_state()
            digest = compute_digest(
                [
                    state.exported_step,
                    config.max_new_tokens,
                    config.precision,
                    get_hashed_fields(examples),
                    *config.checkers,
                ]
            )
            is_current = state.generation_digests.get(split) == digest and run.get_generations_path(split).exists()
            if all(context.all_gather(is_current)):
                continue
            shards = context.all_gather(
                self._generate_records(get_model(), split, slice(context.rank, None, world_size))
            )
            if context.is_main_process:
                run.write_generations(
                    split, (shards[i % world_size][i // world_size] for i in range(len(examples))), digest
                )

    @functools.cached_property
    def _train_overlap(self) -> dict[str, list[bool]]:
        return find_train_overlap(self.train, self.splits) if self.train else {}

    def _generate_records(self, model: Backbone, split: str, share: slice) -> list[dict[str, Any]]:
        """Return the lines of `generations/<split>.jsonl` for a `share` of the examples."""
        examples, generator = self.splits[split][share], build_generator(model, bool(self.config.cuda_graphs))
        records = generate_replies(
            generator, self.tokenizer, examples, self.config.eval.max_new_tokens, description=split
        )
        sums = compute_span_sums(model, self.tokenizer, examples)
        for name in self.config.eval.checkers:
            checker = build_checker(name, self.config.spacy_model, examples, self.context.device, "eval.checkers")
            checked = run_checker(checker, examples, [record["prediction"] for record in records], "eval.checkers")
            for example_sums, reply in zip(sums, checked, strict=True):
                example_sums[f"flagged/{name}"] = [int(bool(reply.spans)), 1]
        for example_sums, is_in_train in zip(sums, self._train_overlap.get(split, [])[share], strict=False):
            example_sums["train_overlap"] = [int(is_in_train), 1]
        return [
            record
            | (
                {"metric_sums": example_sums or {"first_error_probability": [0, 0]}}
                if example_sums or not record["reference"]
                else {}
            )
            for record, example_sums in zip(records, sums, strict=True)
        ]

    def _score_run(self, run: RunDirectory, name: str, rescore: bool) -> System:
        system = System(name, {split: read_rows(run.get_generations_path(split)) for split in self.splits}, {})
        for split, rows in system.rows.items():
            scores = None if rescore else Scores.load(run.get_scores_path(split), rows)
            if not scores or any(
                scores.signature.get(key) != value for key, value in self.scorer.get_signature().items()
            ):
                scores = self.scorer(rows)
                scores.save(run.get_scores_path(split))
            system.scores[split] = scores
        metrics = {split: scores.get_values() for split, scores in system.scores.items()}
        run.write_metrics(self.config, metrics, system.get_signature(list(metrics)))
        return system


def evaluate_run(
    config: Config, run: RunDirectory, dataset: TripletDataset, scorer: Scorer, context: DistributedContext
) -> tuple[System, System | None] | None:
    """Evaluate the exported `model/`. The main process gets the result of `Evaluator.score_splits`."""
    state, is_enabled = run.read_state(), config.eval.max_examples != 0
    if all(context.all_gather(not is_enabled and bool(state.scored_splits))):
        return None  # eval.max_examples=0 keeps existing scores
    evaluator = Evaluator(
        config,
        dataset.corpus.get_evaluation_splits(config.eval.splits),
        dataset.tokenizer,
        scorer,
        context,
        dataset.examples,
    )
    needs_samples = context.is_main_process and is_enabled and state.sampled_step != state.exported_step
    samples = select_samples(dataset) if needs_samples else []
    if context.is_main_process and config.eval.base_model:
        run.base_run.record_export(TrainerState())
    context.barrier()
    evaluator.generate_splits(run, run.model_directory, samples)
    if samples:
        run.write_samples(samples)
    return evaluator.score_splits(run) if context.is_main_process else None
