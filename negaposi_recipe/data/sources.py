"""Loads `dataset.source`: OpenDialKG, the demo's dialogues, a file, a directory or a Hugging Face dataset."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

lazy import datasets

from negaposi_recipe.data import demo, opendialkg
from negaposi_recipe.data.grouping import find_split_groups
from negaposi_recipe.data.options import DEFAULT_OPTIONS, ReadOptions
from negaposi_recipe.data.readers.arrow import list_python_rows
from negaposi_recipe.data.readers.files import SUFFIXES, read_file_rows, split_suffix
from negaposi_recipe.data.readers.record import RawRow, build_records
from negaposi_recipe.data.records import FIELDS, RecordReader
from negaposi_recipe.types import Corpus, Example, Note
from negaposi_recipe.utils.errors import UserError, get_first_line, suggest_nearest
from negaposi_recipe.utils.filesystem import compute_digest, hash_files, read_text
from negaposi_recipe.utils.logging import log_info

MAX_HELD_OUT_GROUPS = 1000  # per split
_SPLIT_PREFIX = re.compile(r"(train|validation|valid|val|dev)([-_.].*)?|test.*")
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}.*")


def load_corpus(source: str, seed: int = 0, options: ReadOptions = DEFAULT_OPTIONS) -> Corpus:
    """Load all splits of `source`. `seed` selects what is held out of a source that has no splits of its own."""
    for name in (options.column_map or {}).keys() - set(FIELDS):
        raise UserError(
            f"dataset.column_map maps fields to your columns; {name} is not a field. {suggest_nearest(name, FIELDS)}"
        )
    if options.span_weights and not options.span_label_field:
        raise UserError("dataset.span_weights needs dataset.span_label_field, the field of a span that holds its type.")
    path = Path(source).expanduser()
    if source.lower() == "opendialkg":
        return opendialkg.read_earl(opendialkg.download_archive())
    if build_splits := {"demo": demo.build_splits, "demo_pairs": demo.build_pair_splits}.get(source):
        return read_corpus(source, build_splits(), dataclasses.replace(options, column_map=None))
    if path.is_dir():
        if not (archives := list(path.glob("*.7z"))) or any(path.glob("train.*")):
            return _load_directory(path, seed, options)
        path = archives[0]
    if not path.exists():
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and split_suffix(path)[1] not in (*SUFFIXES, ".7z"):
            return _load_with_datasets(source, seed, options, lambda: datasets.load_dataset(source, options.subset))
        raise UserError(f"dataset.source: there is no file or directory {source}.")
    if opendialkg.is_earl_archive(path):
        return opendialkg.read_earl(path)
    rows = read_file_rows(path, FIELDS, options)
    first = list(islice(rows, 1))
    if first and opendialkg.is_official_row(first[0][1]):
        return opendialkg.read_official(build_records(chain(first, rows)), seed)
    corpus = read_corpus(source, {"train": chain(first, rows)}, options, ("valid", "test"), seed)
    return dataclasses.replace(corpus, source_digest=hash_files([path]))


def read_corpus(
    source: str,
    rows_by_split: Mapping[str, Iterable[RawRow]],
    options: ReadOptions = DEFAULT_OPTIONS,
    held_out: Sequence[str] = (),
    seed: int = 0,
) -> Corpus:
    """Read each split's rows, and move a tenth of the training dialogues to each of the splits `held_out`."""
    reader, split_digest = RecordReader(options), None
    splits = {name: reader.read_examples(rows) for name, rows in rows_by_split.items()}
    if splits.get("train") == []:
        raise UserError(
            " ".join(
                [f"{source} contains no training examples.", *(f"{n.location}: {n.reason}." for n in reader.notes[:1])]
            )
        )
    if held_out:
        splits |= _hold_out_groups(splits["train"], held_out, seed, options.data_version)
        split_digest = compute_digest([sorted({e.dialogue_id for e in splits.get(name, ())}) for name in held_out])
    names = sorted(splits, key=lambda name: (name != "train", name != "valid", name))
    return Corpus({name: splits[name] for name in names}, reader.skipped, reader.notes, split_digest=split_digest)


def _hold_out_groups(
    examples: list[Example], names: Sequence[str], seed: int, data_version: int
) -> dict[str, list[Example]]:
    groups = find_split_groups(examples) if data_version > 1 else [example.dialogue_id for example in examples]
    order = sorted(set(groups), key=lambda name: compute_digest([seed, name]))
    size = min(MAX_HELD_OUT_GROUPS, (len(order) + 5) // 10)
    if not size:
        log_info(f"Nothing is held out: the data has too few distinct dialogues or prompts ({len(order)}).")
    split_names = {
        group: name for index, name in enumerate(names) for group in order[index * size : (index + 1) * size]
    }
    splits = defaultdict(list)
    for example, group in zip(examples, groups, strict=True):
        splits[split_names.get(group, "train")].append(example)
    return dict(splits)


def read_example_file(
    path: Path, options: ReadOptions = DEFAULT_OPTIONS, require_replies: bool = True
) -> list[Example]:
    """Read a whole file. Entries of `column_map` apply only where it has their columns.

    If `require_replies` is False, each record gives one example, and a .txt file has one user message per line.
    """
    reader = RecordReader(options, require_replies, require_columns=False)
    if path.suffix.lower() == ".txt" and not require_replies:
        lines = enumerate(read_text(path, options.encoding).split("\n"), 1)
        examples = reader.read_examples(
            (f"{path}, line {n}", {"id": n, "history": [line]}) for n, line in lines if line.strip()
        )
    else:
        examples = reader.read_examples(read_file_rows(path, FIELDS, options))
    if summary := summarize_notes(reader.skipped, reader.notes):
        log_info("\n".join(summary))
    if not examples:
        raise UserError(f"{path} contains no records.")
    return examples


def summarize_notes(skipped: Counter[str], notes: Sequence[Note]) -> list[str]:
    """Return a line per reason, with its count and its first location."""
    lines, first_locations = [], {note.reason: note.location for note in reversed(notes)}
    for reason, count in Counter(note.reason for note in notes).items():
        action, _, description = reason.partition(": ")
        lines.append(f"{action.capitalize()} {count:,}: {description} (first: {first_locations[reason]}).")
    return [*(f"Skipped {count:,}: {reason}." for reason, count in skipped.items() if count), *lines]


def normalize_split_name(name: str) -> str | None:
    """Return "train", "valid" or a name that starts with "test", or None if `name` is not a split's."""
    if not (match := _SPLIT_PREFIX.fullmatch(name := name.lower())):
        return None
    return name if not match[1] else "train" if match[1] == "train" else "valid"


def _select_splits(source: str, available: Collection[str], options: ReadOptions) -> tuple[dict[str, str], list[str]]:
    """Return the source's name for each split, and the splits to hold out of train because they name the same one."""
    selected = dict(options.splits or {})
    # A plain name takes precedence over one with a suffix, such as train_old.
    for name in [] if selected else sorted(available, key=lambda name: bool(re.search(r"[-_.]", name))):
        if (
            (split := normalize_split_name(name))
            and (other := selected.setdefault(split, name)) != name
            and re.search(r"[-_.]", other)
        ):
            raise UserError(
                f"In {source}, both {other} and {name} could be the {split} split. Set dataset.splits.{split}."
            )
    if "train" not in selected or any(normalize_split_name(k) != k or v not in available for k, v in selected.items()):
        raise UserError(
            f"{source} has the splits {', '.join(available)}. Say which is train, and optionally valid and test, "
            f"as in dataset.splits.train={next(iter(available))}."
        )
    held_out = [split for split, name in selected.items() if split != "train" and name == selected["train"]]
    return {split: name for split, name in selected.items() if split not in held_out}, held_out


def _load_directory(directory: Path, seed: int, options: ReadOptions) -> Corpus:
    if (directory / "dataset_dict.json").exists() or (directory / "state.json").exists():
        return _load_with_datasets(str(directory), seed, options, lambda: datasets.load_from_disk(str(directory)))
    files: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(directory.iterdir()):
        stem, suffix = split_suffix(path)
        if suffix in SUFFIXES and not path.name.startswith((".", "~$")):
            name = _SHARD_SUFFIX.sub("", stem)
            if files[name] and name == stem:
                raise UserError(f"Both {files[name][0]} and {path} could be the {name} split. Keep one.")
            files[name].append(path)
    if not options.splits and not any(map(normalize_split_name, files)) and any(directory.glob("[!.]*/**/*.*")):
        return _load_with_datasets(
            str(directory), seed, options, lambda: datasets.load_dataset(str(directory), options.subset)
        )
    if not files:
        raise UserError(f"{directory} contains no train file (train{', train'.join(SUFFIXES)}).")
    if options.splits:  # a file may be named with or without its suffix
        options = dataclasses.replace(
            options, splits={k: v if v in files else split_suffix(Path(v))[0] for k, v in options.splits.items()}
        )
    selected, held_out = _select_splits(str(directory), files, options)
    rows = {
        split: chain.from_iterable(read_file_rows(path, FIELDS, options) for path in files[name])
        for split, name in selected.items()
    }
    corpus = read_corpus(str(directory), rows, options, held_out, seed)
    corpus.notes.extend(
        Note(str(paths[0]), "skipped: files that belong to no split")
        for name, paths in files.items()
        if name not in selected.values()
    )
    return dataclasses.replace(
        corpus, source_digest=hash_files(path for name in selected.values() for path in files[name])
    )


def _load_with_datasets(source: str, seed: int, options: ReadOptions, load: Callable[[], Any]) -> Corpus:
    try:
        loaded = load()
    except Exception as error:  # `datasets` wraps network and parser errors in types of its own
        raise UserError(
            f"dataset.source: the datasets library cannot load {source} "
            f"({get_first_line(error.__cause__ or error)[:200]}).\n"
            "Check the name or path, the network and dataset.subset; a gated dataset needs `hf auth login`."
        ) from None
    loaded = loaded if isinstance(loaded, dict) else {"train": loaded}
    selected, held_out = _select_splits(source, loaded, options)
    rows = {split: list_python_rows(loaded[name], f"{source}, split {name}") for split, name in selected.items()}
    return read_corpus(source, rows, options, held_out or (["valid", "test"] if len(rows) == 1 else []), seed)
