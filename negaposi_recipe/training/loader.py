"""Builds the batches of upcoming steps, in worker processes if there are any."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ProcessPoolExecutor

import torch

from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.training.sampler import DistributedBatchSampler
from negaposi_recipe.training.signals import STOP_SIGNALS
from negaposi_recipe.training.step_batch import StepBatch, StepCollator
from negaposi_recipe.types import Negative

_worker_loader: StepLoader  # inherited by each worker through fork


class StepLoader:
    """Use `close` to stop the workers."""

    def __init__(
        self, dataset: TripletDataset, sampler: DistributedBatchSampler, collate: StepCollator, worker_count: int
    ) -> None:
        self.dataset, self.sampler, self.collate, self.worker_count = dataset, sampler, collate, worker_count
        self._futures: dict[int, Future[StepBatch]] = {}
        self._executor = None
        if worker_count:  # fork shares the dataset; other start methods would pickle it and import torch again
            self._executor = ProcessPoolExecutor(
                worker_count, multiprocessing.get_context("fork"), _initialize_worker, (self,)
            )

    def get_batch(self, step: int, mined_negatives: Mapping[int, list[Negative]], prefetch_end: int) -> StepBatch:
        """Return this rank's batch for `step`. `mined_negatives` must not change before the step `prefetch_end`."""
        if self._executor is None:
            return self.build_batch(*self._get_arguments(step, mined_negatives))
        for upcoming in range(step, min(step + 2 * self.worker_count + 1, prefetch_end)):
            if upcoming not in self._futures:
                self._futures[upcoming] = self._executor.submit(
                    _build_in_worker, *self._get_arguments(upcoming, mined_negatives)
                )
        return self._futures.pop(step).result()

    def _get_arguments(
        self, step: int, mined_negatives: Mapping[int, list[Negative]]
    ) -> tuple[int, dict[int, list[Negative]]]:
        indices = self.sampler.get_local_indices(step)
        return step // self.sampler.steps_per_epoch, {index: mined_negatives.get(index, []) for index in indices}

    def build_batch(self, epoch: int, negatives_by_index: dict[int, list[Negative]]) -> StepBatch:
        return self.collate(
            [self.dataset.get_triplet(index, epoch, mined) for index, mined in negatives_by_index.items()]
        )

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)


def _initialize_worker(loader: StepLoader) -> None:
    global _worker_loader
    _worker_loader = loader
    gc.freeze()  # collecting an inherited CUDA tensor would crash a forked process
    torch.set_num_threads(1)
    for number in STOP_SIGNALS:  # the main process needs the workers until it has saved
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphaned worker would keep the run directory locked."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _build_in_worker(epoch: int, negatives_by_index: dict[int, list[Negative]]) -> StepBatch:
    return _worker_loader.build_batch(epoch, negatives_by_index)
