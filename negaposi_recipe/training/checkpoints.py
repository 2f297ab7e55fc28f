"""`checkpoints/`: one file per step, written atomically and loaded without running pickled code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from negaposi_recipe.runs.migration import FORMAT_VERSION, migrate_checkpoint
from negaposi_recipe.utils.errors import OUT_OF_MEMORY_MESSAGE, UserError, explain_error
from negaposi_recipe.utils.filesystem import atomic_write


class CheckpointStore:
    """Files named `<kind>-<step>.pt`. The kind is "step" for resumable state and "best" for `validation.keep_best`."""

    def __init__(self, directory: Path, keep_count: int) -> None:
        self.directory, self.keep_count = directory, keep_count

    def get_path(self, step: int, kind: str = "step") -> Path:
        return self.directory / f"{kind}-{step:08d}.pt"

    def list_steps(self, kind: str = "step") -> list[int]:
        return sorted(int(path.stem.split("-")[1]) for path in self.directory.glob(f"{kind}-{'[0-9]' * 8}.pt"))

    def save(self, step: int, state: dict[str, Any], kind: str = "step") -> None:
        # With a Python file object, a full disk raises OSError.
        with atomic_write(self.get_path(step, kind)) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)

    def remove_stale(self, best_step: int | None, keep_count: int | None = None) -> None:
        """Delete old checkpoints. `best_step` must be the one that the latest checkpoint refers to."""
        stale = [self.get_path(step) for step in self.list_steps()[: -(keep_count or self.keep_count)]]
        stale += [self.get_path(step, "best") for step in self.list_steps("best") if step != best_step]
        for path in (*stale, *self.directory.glob(".*.partial")):
            path.unlink()

    def load(self, step: int, kind: str = "step", mmap: bool = False) -> dict[str, Any]:
        path = self.get_path(step, kind)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except (RuntimeError, pickle.UnpicklingError, EOFError) as error:
            if explain_error(error) == OUT_OF_MEMORY_MESSAGE:
                raise
            raise UserError(
                f"{path} is corrupt or contains more than tensors. Delete it to resume from the previous checkpoint."
            ) from None
        return migrate_checkpoint(state, path)
