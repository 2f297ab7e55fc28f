"""OpenDialKG, from EARL's archive or from the official CSV."""

import hashlib
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import starmap
from pathlib import Path
from typing import Any

from filelock import FileLock
lazy import pooch
lazy import py7zr

from negaposi_recipe.data.readers.record import Record, normalize_column_name
from negaposi_recipe.types import Corpus, Example, build_history, normalize_triple, verbalize_triples
from negaposi_recipe.utils.errors import UserError, get_first_line
from negaposi_recipe.utils.filesystem import get_cache_directory, load_or_compute, read_text
from negaposi_recipe.utils.logging import log_info

URL = "https://raw.githubusercontent.com/thu-coai/earl/a5ed8c1ea3e074e9e68639b84c323d719994b466/data/opendialkg/data.7z"
SHA256 = "e9288c5631440aa5e999ae6be2da92728613ac45fa18e46be139776dbcb45397"
LICENSE_NOTICE = (
    "OpenDialKG (Moon, Shah, Kumar and Subba, ACL 2019) is licensed CC BY-NC 4.0: not for commercial use. "
    "The Seen and Unseen split is EARL's (Zhou et al., EMNLP 2021)."
)
EARL_SPLITS = {
    "train": slice(-2400),
    "valid": slice(-2400, -1200),
    "test_seen": slice(-1200, -600),
    "test_unseen": slice(-600, None),
}
Dialogue = list[tuple[str, list[list[str]]]]  # each turn's text and triples


def download_archive() -> Path:
    archive = get_cache_directory() / "opendialkg.7z"
    with FileLock(get_cache_directory() / "opendialkg.lock"):
        if archive.exists() and _compute_sha256(archive) == SHA256:
            return archive
        pooch.get_logger().setLevel("WARNING")
        log_info(LICENSE_NOTICE)
        advice = f"Fetch {URL} some other way, and give its path as dataset.source."
        try:
            downloader = pooch.HTTPDownloader(progressbar=True, timeout=30)
            pooch.retrieve(URL, f"sha256:{SHA256}", archive.name, archive.parent, downloader=downloader)
        except ValueError:
            raise UserError(f"The download of OpenDialKG does not have the expected hash.\n{advice}") from None
        except OSError as error:
            if error.errno:  # a filesystem error; network errors have no errno
                raise
            raise UserError(f"Could not download OpenDialKG. Check the network.\n{advice}") from None
    return archive


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_earl_archive(path: Path) -> bool:
    """Return whether `path` is EARL's archive or its extracted data.json."""
    if path.name != "data.json":
        return path.suffix == ".7z"
    with path.open("rb") as file:
        file.readline()
        return file.readline().startswith(b'{"kg"')


def read_earl(path: Path) -> Corpus:
    dialogues = list(enumerate(load_or_compute(f"earl-{_compute_sha256(path)}", lambda: _parse_earl_dialogues(path))))
    return _build_corpus({name: dialogues[part] for name, part in EARL_SPLITS.items()}, "earl")


def _parse_earl_dialogues(path: Path) -> list[Dialogue]:
    try:
        with tempfile.TemporaryDirectory() as directory:
            if path.suffix == ".7z":
                with py7zr.SevenZipFile(path) as archive:
                    archive.extract(directory, ["data.json"])
            text = read_text(Path(directory, "data.json") if path.suffix == ".7z" else path)
        # The first line is the knowledge base. A dialogue's "kg" leaks its later turns, so it is not read.
        return [json.loads(line)["dialog"] for line in text.split("\n")[1:] if line.strip()]
    except (py7zr.exceptions.ArchiveError, FileNotFoundError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not EARL's OpenDialKG archive ({get_first_line(error)}).") from None


def is_official_row(row: Any) -> bool:
    return isinstance(row, dict) and {"messages", "user_rating", "assistant_rating"} <= {
        *map(normalize_column_name, row)
    }


def read_official(records: Iterable[Record], seed: int) -> Corpus:
    dialogues = []
    for record in records:
        try:
            dialogues.append(_parse_official_dialogue(json.loads(record.fields["messages"])))
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            raise record.make_error("Messages", f"not in OpenDialKG's format ({error!r})") from None
    usable = {number: dialogue for number, dialogue in enumerate(dialogues) if len(dialogue) > 1}
    splits = _split_by_heads(usable, random.Random(seed))
    corpus = _build_corpus({name: [(n, usable[n]) for n in sorted(ns)] for name, ns in splits.items()}, "official")
    corpus.skipped["dialogues with fewer than two turns"] += len(dialogues) - len(usable)
    return corpus


def _parse_official_dialogue(messages: list[dict[str, Any]]) -> Dialogue:
    turns: Dialogue = []
    pending_paths: dict[str, list[list[str]]] = defaultdict(list)  # attached to the sender's next message
    speaker = None
    for message in messages:
        sender = message["sender"]
        if message.get("action_id") == "kgwalk/choose_path":
            pending_paths[sender] += [[head, relation, tail] for head, relation, tail in message["metadata"]["path"][1]]
        elif message["type"] == "chat" and (text := message["message"].strip()):
            earlier, triples = turns.pop() if sender == speaker else ("", [])
            turns.append((f"{earlier} {text}".strip(), triples + pending_paths.pop(sender, [])))
            speaker = sender
    return turns


def _split_by_heads(dialogues: dict[int, Dialogue], rng: random.Random) -> dict[str, list[int]]:
    """Assign about 5% of the dialogues to each test split and 10% to validation.

    `test_unseen` gets the dialogues with the rarest head entities. Other dialogues that share one of those heads go
    to validation, so that the heads are absent from training.
    """
    heads = {n: {triple[0] for _, triples in turns for triple in triples} for n, turns in dialogues.items()}
    dialogues_by_head = defaultdict(set)
    for number, names in heads.items():
        for name in names:
            dialogues_by_head[name].add(number)
    order = rng.sample(list(dialogues), len(dialogues))
    size = len(order) // 20
    unseen = sorted(filter(heads.get, order), key=lambda n: max(len(dialogues_by_head[h]) for h in heads[n]))[:size]
    excluded = {other for number in unseen for name in heads[number] for other in dialogues_by_head[name]}
    remaining = [number for number in order if number not in excluded]
    valid = list(excluded - set(unseen))
    train_start = size + max(0, 2 * size - len(valid))
    return {
        "train": remaining[train_start:],
        "valid": valid + remaining[size:train_start],
        "test_seen": remaining[:size],
        "test_unseen": unseen,
    }


def _build_corpus(splits: dict[str, list[tuple[int, Dialogue]]], source_format: str) -> Corpus:
    corpus = Corpus({name: [] for name in splits}, opendialkg_format=source_format)
    for name, dialogues in splits.items():
        for number, dialogue in dialogues:
            turns = [(turn, text.strip(), path) for turn, (text, path) in enumerate(dialogue) if text.strip()]
            corpus.skipped["empty turns"] += len(dialogue) - len(turns)
            # The history from each speaker's perspective. Every example's history is a slice of one of these.
            views = [build_history([text for _, text, _ in turns[: len(turns) - cut]]) for cut in (0, 1)]
            for index, (turn, text, path) in enumerate(turns):
                if turn:
                    history, triples = views[(len(turns) - index) % 2][:index], tuple(starmap(normalize_triple, path))
                    example = Example(
                        f"{number}-{turn}", str(number), text, history, None, verbalize_triples(triples), triples
                    )
                    corpus.splits[name].append(example)
    return corpus
