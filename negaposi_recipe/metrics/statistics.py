"""Bootstrap intervals and paired tests. Dialogues are resampled whole, because their turns are correlated."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from negaposi_recipe.metrics.definitions import Metric, get_metric
from negaposi_recipe.metrics.scorer import MetricSums

RESAMPLE_COUNT = 2000
CONFIDENCE_LEVEL = 0.95
MIN_DIALOGUES = 5  # no interval is computed for fewer
_MAX_DRAWS_PER_CHUNK = 2**22


class Estimate(NamedTuple):
    value: float
    resampled: np.ndarray  # the value on each resample; empty if the metric has no interval
    dialogue_count: int  # dialogues that contribute to the value
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_rate: bool = False

    def _compute_deviations(self) -> np.ndarray:
        """Return the resampled deviations, scaled by the t/normal quantile ratio to correct small-sample coverage."""
        n, tail = self.dialogue_count, (1 + CONFIDENCE_LEVEL) / 2
        if n < MIN_DIALOGUES:
            return np.empty(0)
        widening = math.sqrt(n / (n - 1)) * stdtrit(n - 1, tail) / ndtri(tail)
        return widening * (self.resampled[np.isfinite(self.resampled)] - self.value)

    def get_interval(self) -> tuple[float, float] | None:
        if not len(deviations := self._compute_deviations()):
            return None
        margins = np.quantile(deviations, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
        if self.is_rate and np.ptp(deviations) < 1e-9:  # no event was seen: use the exact binomial bound
            margins = np.array([-100, 100]) * (1 - ((1 - CONFIDENCE_LEVEL) / 2) ** (1 / self.dialogue_count))
        low, high = np.clip(self.value + margins, *self.bounds)
        return float(low), float(high)

    def get_p_value(self) -> float | None:
        """Return the two-sided p-value for a true value of 0. It is below 0.05 when the interval excludes 0."""
        if not len(shifted := self.value + self._compute_deviations()):
            return None
        tail_count = min((shifted <= 1e-9).sum(), (shifted >= -1e-9).sum())
        return float(min(1, (2 * tail_count + 1) / (len(shifted) + 1)))

    def subtract(self, other: Estimate) -> Estimate:
        bounds = self.bounds[0] - other.bounds[1], self.bounds[1] - other.bounds[0]
        count = min(self.dialogue_count, other.dialogue_count)
        return Estimate(self.value - other.value, self.resampled - other.resampled, count, bounds, self.is_rate)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    values, resampled, dialogue_counts, *_ = zip(*estimates, strict=True)
    return estimates[0]._replace(
        value=float(np.mean(values)), resampled=np.mean(resampled, axis=0), dialogue_count=min(dialogue_counts)
    )


def bootstrap_metrics(
    systems: Sequence[MetricSums],
    dialogue_ids: Sequence[str],
    resamples: int = RESAMPLE_COUNT,
    seed: int = 0,
    metrics: Mapping[str, Metric] | None = None,
) -> list[dict[str, Estimate]]:
    """Estimate each system's metrics on the same resamples. A reply without a dialogue id is its own cluster."""
    index: dict[object, int] = {}
    dialogue = [index.setdefault(name or i, len(index)) for i, name in enumerate(dialogue_ids)]
    count = len(index)
    dialogue_sums = {}
    for system, numbers in enumerate(systems):
        for name, rows in numbers.items():
            dialogue_sums[system, name] = np.stack(
                [np.bincount(dialogue, column, count) for column in np.array(rows).T], 1
            )
    all_sums = np.hstack(list(dialogue_sums.values()))
    rng, chunk_size, sums = np.random.default_rng(seed), max(1, _MAX_DRAWS_PER_CHUNK // count), []
    for start in range(0, resamples, chunk_size):
        drawn = rng.integers(count, size=(min(chunk_size, resamples - start), count))
        sums.append(np.stack([np.bincount(row, minlength=count) for row in drawn]) @ all_sums)
    split_indices = np.cumsum([metric_sums.shape[1] for metric_sums in dialogue_sums.values()])[:-1]

    results: list[dict[str, Estimate]] = [{} for _ in systems]
    for ((system, name), metric_sums), resampled in zip(
        dialogue_sums.items(), np.split(np.vstack(sums), split_indices, axis=1), strict=True
    ):
        metric = metrics[name] if metrics else get_metric(name)
        if math.isfinite(value := float(metric.aggregate(metric_sums.sum(0)[None])[0])):
            resampled_values = metric.aggregate(resampled) if metric.resampled else np.empty(0)
            results[system][name] = Estimate(
                value, resampled_values, int(metric_sums.any(axis=1).sum()), (0, metric.maximum), metric.is_rate
            )
    return results
