"""Resolves `base_model`, a Hub id or a path, to a local directory. This module does not import torch."""

import hashlib
from pathlib import Path
from typing import Any

lazy from huggingface_hub import errors, snapshot_download

from negaposi_recipe.utils.errors import UserError, explain_error, get_first_line
from negaposi_recipe.utils.filesystem import read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_METADATA_PATTERNS = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str, weights: bool = True) -> Path:
    """Return the local directory of the model `name`, downloading it if necessary, with or without `weights`."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        directory = _download_model(name, weights)
    if not (directory / "config.json").exists():
        raise UserError(f"{name} is not a transformers model: it has no config.json.")
    return directory


def _download_model(name: str, weights: bool) -> Path:
    def download_snapshot(patterns: list[str], **options: Any) -> Path:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], **options))

    if name.startswith((".", "/", "~")):
        raise UserError(f"There is no model directory {name}.")
    try:
        # Prefer the cache to the Hub: it is faster, and a resumed run gets the same weights.
        for patterns in (
            [[*_METADATA_PATTERNS, pattern] for pattern in _WEIGHT_PATTERNS] if weights else [_METADATA_PATTERNS]
        ):
            try:
                directory = download_snapshot(patterns, local_files_only=True)
                if _is_complete(directory, weights):
                    return directory
            except errors.LocalEntryNotFoundError:
                pass
            if _is_complete(directory := download_snapshot(patterns), weights):
                break
        return directory
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise UserError(
            f"The model {name} is neither a directory nor a model on huggingface.co. Check the name."
        ) from None
    except Exception as error:  # the HTTP and Xet clients raise their own types when a connection drops
        if explain_error(error) and not isinstance(error, ConnectionError | TimeoutError):
            raise
        raise UserError(
            f"Could not download {name} ({get_first_line(error)[:160]}).\n"
            "Check the name, the network and `hf auth login`, or give base_model a local directory."
        ) from None


def _is_complete(directory: Path, weights: bool) -> bool:
    has_tokenizer = (
        any((directory / name).exists() for name in VOCABULARY_FILES) and (directory / "config.json").exists()
    )
    return has_tokenizer and (not weights or has_weights(directory))


def has_weights(directory: Path) -> bool:
    files = list_weight_files(directory)
    return bool(files) and all(file.exists() for file in files)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files that transformers would load."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (directory / name).exists():
            return [directory / name]
        if (index := directory / f"{name}.index.json").exists():
            return sorted({directory / shard for shard in read_json(index)["weight_map"].values()})
    return []


def compute_model_fingerprint(directory: Path) -> str:
    """Hash config.json and evenly spaced samples of the weight files."""
    hasher = hashlib.sha256((directory / "config.json").read_bytes())
    for path in list_weight_files(directory):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, size // 256 + 1):
                file.seek(offset)
                hasher.update(file.read(4096))
    return hasher.hexdigest()[:16]
