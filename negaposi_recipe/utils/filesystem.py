"""Atomic file writes, text and JSON reads, and the per-user cache."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
import webencodings
from filelock import FileLock

from negaposi_recipe.utils.errors import UserError

_WEIGHT_FILE_PATTERN = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def get_cache_directory() -> Path:
    """Return the directory of downloads and cached analyses, creating it if necessary."""
    directory = Path(os.environ.get("NEGAPOSI_HOME") or platformdirs.user_cache_dir("negaposi"))
    directory.mkdir(0o755, parents=True, exist_ok=True)  # NLTK refuses a group-writable directory
    return directory


def compute_digest(items: Iterable[Any]) -> str:
    """Return a 16-digit hex hash of JSON-serializable `items`."""
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(json.dumps(item).encode() + b"\n")
    return hasher.hexdigest()[:16]


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file or directory written there is synced and then replaces `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path, backup_path = (path.with_name(f".{path.name}.{state}") for state in ("partial", "old"))
    remove_path(temporary_path)
    try:
        yield temporary_path
        os.umask(umask := os.umask(0o077))
        mode = 0o666 & ~umask
        for file in filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]):
            file.chmod(mode)  # safetensors creates files with mode 0600
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        remove_path(backup_path)
        if path.is_dir():  # a non-empty directory cannot be replaced by one rename
            for item in path.iterdir():  # keep files that the user added, except stale weight files
                if not (temporary_path / item.name).exists() and not _WEIGHT_FILE_PATTERN.fullmatch(item.name):
                    (shutil.copytree if item.is_dir() else shutil.copy2)(item, temporary_path / item.name)
            path.replace(backup_path)
        temporary_path.replace(path)
        remove_path(backup_path)
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def write_jsonl(path: Path, records: Iterable[Any]) -> None:
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def decode_text(data: bytes, path: Path, encoding: str = "utf-8") -> str:
    """Decode the contents of `path` by its byte-order mark, or else as `encoding`. Line endings are kept."""
    try:
        text, _ = webencodings.decode(data, encoding, errors="strict")
        if (index := text.find("\0")) < 0:
            return text
        line, problem = text.count("\n", 0, index) + 1, "it has a NUL byte"
    except UnicodeDecodeError as error:
        line, problem = error.object.count(b"\n", 0, error.start) + 1, error.reason
    except LookupError:
        raise UserError(f"dataset.encoding must name an encoding, such as cp1252, got {encoding}.") from None
    raise UserError(
        f"{path}, line {line}: not {encoding.upper()} text ({problem}). Save it as UTF-8 "
        '(in a spreadsheet, "CSV UTF-8") '
        "or, for a dataset, set dataset.encoding, as in dataset.encoding=cp1252."
    )


def read_text(path: Path, encoding: str = "utf-8") -> str:
    return decode_text(path.read_bytes(), path, encoding).replace("\r\n", "\n").replace("\r", "\n")


def hash_files(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_digest(digests)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def require_new_path(name: str | Path) -> Path:
    """Return `name` as a path. Raise `UserError` if it exists."""
    if Path(name).exists():
        raise UserError(f"{name} already exists. Choose another name, or delete it first.")
    return Path(name)


def load_or_compute(name: str, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, cached as JSON across processes and runs. `name` must include a hash of the inputs."""
    path = get_cache_directory() / "cache" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_json(path, compute(), indent=None)
    return read_json(path)
