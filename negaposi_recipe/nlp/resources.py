"""Locates or downloads spaCy's model and WordNet."""

import functools
import importlib.util
import io
import re
import shutil
import socket
import tempfile
import textwrap
import warnings
import zipfile
from pathlib import Path
from typing import Any

from filelock import FileLock
lazy import nltk
lazy import pooch
lazy import spacy
lazy from nltk.corpus.reader import WordNetCorpusReader
lazy from thinc.api import use_ops

from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import atomic_write, get_cache_directory, read_json

SPACY_MODEL = "en_core_web_sm"
SPACY_RELEASES = "https://github.com/explosion/spacy-models/releases/download"
SPACY_MODEL_VERSION = "3.8.0"  # matches the spaCy version in pyproject.toml
SYSTEM_WORDNET = Path("/usr/share/wordnet")
TIMEOUT_SECONDS = 20


class ResourceUnavailableError(UserError):
    """A missing resource. It is fatal for corruptions; metrics that need it are reported as null."""


def _find_pipeline(directory: Path) -> Path | None:
    """Return `directory`, or the subdirectory in which a Python package stores its pipeline."""
    return next((path.parent for path in [*directory.glob("config.cfg"), *directory.glob("*/config.cfg")]), None)


def find_spacy_model(name: str) -> Path:
    """Return the pipeline's directory, without importing spaCy, so that cached analyses load quickly."""
    candidates = [Path(name).expanduser()]
    if name.isidentifier():
        package = importlib.util.find_spec(name)
        candidates += [*map(Path, (package and package.submodule_search_locations) or []), get_cache_directory() / name]
    with FileLock(get_cache_directory() / "spacy.lock"):
        if pipeline := next(filter(None, map(_find_pipeline, candidates)), None):
            return pipeline
        if not name.isidentifier():
            raise ResourceUnavailableError(f"spacy_model: {name} is not a directory that contains a spaCy pipeline.")
        return _fetch_spacy_model(name)


def _fetch_spacy_model(name: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    release = f"{name}-{SPACY_MODEL_VERSION}"
    with tempfile.TemporaryDirectory() as download_directory:
        try:
            pooch.retrieve(
                f"{SPACY_RELEASES}/{release}/{release}-py3-none-any.whl",
                known_hash=None,
                path=download_directory,
                downloader=pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS),
                processor=pooch.Unzip(extract_dir="wheel"),
            )
        except OSError, zipfile.BadZipFile:  # a proxy's login page is not a wheel
            raise ResourceUnavailableError(
                f"spaCy's model {name} is missing and could not be downloaded from GitHub. "
                f"Retry with `python -m spacy download {name}`, or point spacy_model (--spacy-model) at a copy, "
                f"such as conda-forge's spacy-model-{name}."
            ) from None
        with atomic_write(get_cache_directory() / name) as temporary_path:
            shutil.move(Path(download_directory, "wheel", name, release), temporary_path)
    return get_cache_directory() / name


def get_spacy_model_version(directory: Path) -> str:
    meta = read_json(directory / "meta.json")
    return f"{meta['lang']}_{meta['name']}-{meta['version']}"


@functools.cache
def load_spacy(directory: Path, task: str) -> Any:
    """Load only the pipeline components that `task` ("entities" or "phrases") needs."""
    grammar = ["tagger", "morphologizer", "parser", "attribute_ruler"]
    with use_ops("numpy", use_blis=False):  # NumPy's matmul is faster than BLIS
        nlp = spacy.load(directory, exclude=["lemmatizer", "senter", *(["ner"] if task == "phrases" else grammar)])
    if "tok2vec" in nlp.pipe_names and not nlp.get_pipe("tok2vec").listening_components:
        nlp.remove_pipe("tok2vec")
    return nlp


def find_wordnet(setting: str | None) -> Path:
    """Return WordNet's directory or NLTK's zip file. `setting` overrides the search."""
    if setting:
        path = Path(setting).expanduser()
        if path.is_file() or (path / "data.noun").exists():
            return path
        raise ResourceUnavailableError(f"wordnet: {setting} is neither a WordNet directory nor NLTK's wordnet.zip.")
    fetched = get_cache_directory() / "corpora" / "wordnet.zip"
    for path in (get_cache_directory() / "wordnet", fetched, SYSTEM_WORDNET):
        if path.exists():
            return path
    for directory in nltk.data.path:
        for path in Path(directory, "corpora", "wordnet"), Path(directory, "corpora", "wordnet.zip"):
            if path.exists():
                return path
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # NLTK's downloader sets none
    try:
        with FileLock(get_cache_directory() / "wordnet.lock"):
            for directory in get_cache_directory(), fetched.parent:  # NLTK refuses a group-writable directory
                directory.mkdir(exist_ok=True)
                directory.chmod(directory.stat().st_mode & ~0o022)
            nltk.download("wordnet", str(get_cache_directory()), quiet=True, print_error_to=(errors := io.StringIO()))
    finally:
        socket.setdefaulttimeout(timeout)
    if not fetched.exists():
        cause = textwrap.shorten(errors.getvalue().replace("[nltk_data]", ""), 200)
        raise ResourceUnavailableError(
            f"WordNet is missing and could not be downloaded from GitHub ({cause}). "
            "Retry with `python -m nltk.downloader wordnet`, install Debian's wordnet-base, "
            "or point wordnet (--wordnet) at a copy."
        )
    return fetched


@functools.cache
def load_wordnet(path: Path) -> Any:
    class EnglishWordNet(WordNetCorpusReader):
        def open(self, file: str) -> Any:
            if file == "lexnames":  # missing from Debian's package; METEOR does not use it
                return io.StringIO("".join(f"{number} category{number} 0\n" for number in range(45)))
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            """Skip the version mapping, which only non-English WordNets need."""

    path = path.resolve()
    nltk.data.path.append(str(path.parent))  # NLTK refuses paths outside this list
    root = nltk.data.ZipFilePathPointer(str(path), "wordnet/") if path.is_file() else str(path)
    with warnings.catch_warnings(action="ignore"):  # "multilingual functions are not available"
        return EnglishWordNet(root, None)


def get_wordnet_version(path: Path) -> str:
    """Read the version from a data file's license header, which is much faster than loading WordNet."""
    directory = zipfile.Path(path, "wordnet/") if path.is_file() else path
    with (directory / "data.adj").open("rb") as file:
        match = re.search(rb"Word[nN]et (\S+) Copyright", file.read(4096))
    return match[1].decode() if match else "unknown"
