"""`negaposi evaluate`."""

import dataclasses
from argparse import Namespace
from pathlib import Path

from negaposi_recipe.cli.model_source import find_run, open_model_source
from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.preparation import prepare_corpus
from negaposi_recipe.data.sources import load_corpus, read_example_file
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.evaluation.evaluator import Evaluator
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.reporting.summary import publish_results
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.types import Corpus, Example
from negaposi_recipe.utils.device import configure_allocator, resolve_device
from negaposi_recipe.utils.errors import UserError, get_first_line
from negaposi_recipe.utils.filesystem import require_new_path
from negaposi_recipe.utils.logging import log_info


def run_evaluate(arguments: Namespace) -> None:
    run = find_run(arguments.run)
    if not run and not (arguments.data and arguments.output):
        raise UserError(
            f"{arguments.run} is not a run directory. To score a model, give --data FILE --output DIRECTORY."
        )
    config, model_directory, tokenizer = open_model_source(arguments.run, arguments.overrides)
    device, options = resolve_device(config.device), ReadOptions.from_config(config)
    if run:
        config = dataclasses.replace(config, device=run.read_config().device)
        if not arguments.output:
            _check_same_settings(config, run, arguments.data)
    else:
        config = dataclasses.replace(
            config,
            base_model=arguments.run,
            output_dir=str(arguments.output),
            dataset=dataclasses.replace(config.dataset, source=str(arguments.data)),
        )
    if arguments.data:
        corpus = Corpus({"test": read_example_file(arguments.data, dataclasses.replace(options, data_version=2))})
    else:
        corpus = _load_corpus(config)
    train = _load_training_examples(run, config, corpus, bool(arguments.data)) if run else None
    scored = Corpus(corpus.get_evaluation_splits("test" if arguments.data else config.eval.splits))
    splits = prepare_corpus(scored, tokenizer, config.dataset.truncate_knowledge, options.prompt_format).splits

    configure_allocator()
    output = run if run and not arguments.output else RunDirectory(require_new_path(arguments.output))
    output.acquire_lock()
    if arguments.output:
        output.begin_evaluation(run, corpus.opendialkg_format)
    evaluator = Evaluator(
        config, splits, tokenizer, Scorer(config.spacy_model, config.wordnet), DistributedContext(device), train
    )
    evaluator.generate_splits(output, model_directory)
    publish_results(output, *evaluator.score_splits(output, rescore=True))


def _check_same_settings(config: Config, run: RunDirectory, data: Path | None) -> None:
    stored, changeable = (
        run.read_config(),
        {"spacy_model", "wordnet", *([] if run.read_state().scored_splits else ["eval"])},
    )
    if data or dataclasses.replace(config, **{key: getattr(stored, key) for key in changeable}) != stored:
        raise UserError("Scores on other data or settings need --output DIRECTORY, so that the run keeps its own.")


def _load_corpus(config: Config) -> Corpus:
    seed = config.seed if config.dataset.split_seed is None else config.dataset.split_seed
    return load_corpus(config.dataset.source, seed, ReadOptions.from_config(config))


def _load_training_examples(
    run: RunDirectory, config: Config, corpus: Corpus, is_other_file: bool
) -> list[Example] | None:
    """Return the run's training examples if its source is still readable. Refuse a new split of that source."""
    stored, state = run.read_config(), run.read_state()
    is_same_path = (
        Path(config.dataset.source).expanduser().resolve() == Path(stored.dataset.source).expanduser().resolve()
    )
    if not is_other_file and (is_same_path or (state.source_digest or "") == corpus.source_digest):
        if state.split_digest not in (None, corpus.split_digest):
            raise UserError(
                f"{config.dataset.source} now splits differently, so its test split may contain training examples.\n"
                "Revert the change to it or to the seed, or give --data a file of new records."
            )
        return corpus.splits["train"]
    try:
        return _load_corpus(stored).splits["train"]
    except (UserError, OSError) as error:
        log_info(f"The overlap with the training data is not counted: {get_first_line(error)}")
        return None
