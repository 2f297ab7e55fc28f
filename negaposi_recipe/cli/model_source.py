"""Opens a model with the prompt format that it was trained with, for `generate` and `evaluate`."""

from pathlib import Path

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.config.schema import Config, resolve_data_version
from negaposi_recipe.data.builder import load_chat_template
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.models.backends import resolve_model_settings
from negaposi_recipe.models.hub import has_weights, model_folder
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import UserError


def find_run(name: str) -> RunDirectory | None:
    """Return the run that `name` is, or whose `model/` it is."""
    path = Path(name).expanduser()
    candidates = [path, path.resolve().parent] if path.resolve().name == "model" else [path]
    return next((run for run in map(RunDirectory, candidates) if run.exists), None)


def open_model_source(name: str, overrides: list[str]) -> tuple[Config, Path, ChatTokenizer]:
    """Return the config, model directory and tokenizer of `name`: a run directory, a model directory or a Hub id."""
    if not (run := find_run(name)):
        config, directory, history_turns = load_config("sft", overrides), model_folder(name), None
    elif has_weights(run.model_directory):
        config = run.read_config(["device=auto", *overrides])  # the training device may be unavailable
        directory, history_turns = run.model_directory, run.read_state().history_turns
    else:
        raise UserError(f"{name} has no model/ yet. Run its training command again to finish it.")
    if not isinstance(config.dataset.history_turns, str):
        history_turns = config.dataset.history_turns
    config = resolve_model_settings(config, directory)
    chat_template = None if run else load_chat_template(config.chat_template)  # an export includes it
    return (
        config,
        directory,
        ChatTokenizer(directory, int(config.max_seq_len), history_turns, chat_template, resolve_data_version(config)),
    )
