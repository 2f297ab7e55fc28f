"""Builds a config's dataset, for training and for the commands."""

import gc
from itertools import chain
from pathlib import Path

from negaposi_recipe.config.instantiation import instantiate_component
from negaposi_recipe.config.schema import Config, resolve_data_version
from negaposi_recipe.data.grouping import find_train_overlap
from negaposi_recipe.data.sources import summarize_notes
from negaposi_recipe.data.text_encoder import load_hf_tokenizer
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.models.backends import resolve_model_settings
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.objectives import build_objective
from negaposi_recipe.types import Corpus
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_text


def build_dataset(config: Config, model_directory: Path) -> TripletDataset:
    gc.disable()  # loading creates millions of long-lived objects, which the collector would scan repeatedly
    try:
        tokenizer = ChatTokenizer(
            model_directory,
            int(resolve_model_settings(config, model_directory).max_seq_len),
            None,
            load_chat_template(config.chat_template),
            resolve_data_version(config),
        )
        dataset = instantiate_component(
            config.dataset, "dataset", tokenizer, seed=config.seed, spacy_model=config.spacy_model
        )
    finally:
        gc.enable()
    return dataset if build_objective(config.loss).requirements.negatives else dataset.without_negatives()


def describe_corpus(corpus: Corpus) -> str:
    """Summarize the splits, what was skipped or changed, and any overlap with the training split."""
    lines = ["Examples: " + ", ".join(f"{len(examples):,} {name}" for name, examples in corpus.splits.items()) + "."]
    examples = list(chain(*corpus.splits.values()))
    if raw_count := sum(example.prompt is not None for example in examples):
        lines.append(f"Prompt format: {raw_count:,} raw, {len(examples) - raw_count:,} chat (dataset.prompt_format).")
    elif not corpus.opendialkg_format:
        lines.append("Prompt format: chat.")
    if not corpus.opendialkg_format:  # its published split is fixed; metrics.json has its overlap
        others = {name: split for name, split in corpus.splits.items() if name != "train"}
        for name, flags in find_train_overlap(corpus.splits.get("train", []) if others else [], others).items():
            if any(flags):
                lines.append(
                    f"Overlap: {sum(flags):,} of {len(flags):,} examples in {name} "
                    "repeat a prompt or an exchange of train."
                )
    return "\n".join([*lines, *summarize_notes(corpus.skipped, corpus.notes)])


def load_chat_template(setting: str | None) -> str | None:
    """Return the Jinja source that `chat_template` names: a file, or the template of another model."""
    if setting is None:
        return None
    if (path := Path(setting).expanduser()).is_file() or path.suffix == ".jinja":
        return read_text(path)
    if not (tokenizer := load_hf_tokenizer(model_folder(setting, weights=False))).chat_template:
        raise UserError(f"chat_template: {setting} has no chat template.")
    return tokenizer.get_chat_template()
