"""Metric definitions. Each metric is a function of sums over replies, so that it can be bootstrapped."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
lazy from sacrebleu import BLEU

DEFINITIONS_VERSION = 1  # increment with any change that affects a score
Aggregation = Callable[[np.ndarray], np.ndarray]  # [samples, sums] -> [samples]; NaN where there is no score


def _compute_mean(sums: np.ndarray) -> np.ndarray:
    return np.divide(sums[:, 0], sums[:, 1], out=np.full(len(sums), np.nan), where=sums[:, 1] > 0)


def _compute_percentage(sums: np.ndarray) -> np.ndarray:
    return 100 * _compute_mean(sums)


def _compute_sacrebleu(sums: np.ndarray) -> np.ndarray:
    counts = np.rint(sums).astype(int).tolist()
    return np.array([BLEU.compute_bleu(c[:4], c[4:8], c[8], c[9], smooth_method="exp").score for c in counts])


def _compute_nist(sums: np.ndarray) -> np.ndarray:
    information, ngram_counts = np.split(sums[:, :-2], 2, axis=1)
    length_ratio = np.clip(sums[:, -2] / np.maximum(sums[:, -1], 1), 1e-30, 1)
    penalty = 0.5 ** ((np.log(length_ratio) / np.log(2 / 3)) ** 2)  # 0.5 at a length ratio of 2/3
    return (information / np.maximum(ngram_counts, 1)).sum(1) * penalty


class Metric(NamedTuple):
    label: str
    description: str
    aggregate: Aggregation = _compute_percentage
    maximum: float = 100
    resampled: bool = True
    is_rate: bool = False  # each reply scores 0 or 100


METRICS = {
    "f1": Metric("F1", "words shared with the reference"),
    "rouge_l": Metric("RL", "ROUGE-L"),
    "bleu2": Metric("B2", "sentence BLEU-2"),
    "bleu4": Metric("B4", "sentence BLEU-4"),
    "sacrebleu": Metric("SacreBLEU", "corpus BLEU", _compute_sacrebleu),
    "nist": Metric("NIST", "corpus NIST", _compute_nist, np.inf),
    "meteor": Metric("MT", "METEOR"),
    "kf1": Metric("KF1", "words shared with the knowledge, over all turns"),
    "kf1_grounded": Metric("KF1 grounded", "the same, over turns with knowledge"),
    "ef1": Metric("EF1", "entities shared with the reference"),
    "ef1_lower": Metric("EF1 lower", "the same on lowercased text, to set beside the paper's"),
    "unsupported": Metric("Unsupported", "names an entity that the context lacks; lower is better", is_rate=True),
    "copied": Metric("Copied", "only repeats the knowledge", is_rate=True),
    "length": Metric("Length", "words in a reply", _compute_mean, np.inf),
    "empty": Metric("Empty", "replies with no text", is_rate=True),
    "cut_off": Metric("Cut off", "replies that did not end by themselves", is_rate=True),
    # Resampling with replacement biases it downward, so it has no interval.
    "distinct2": Metric("Distinct-2", "distinct word pairs, of all in all replies", resampled=False),
    "repetition": Metric("Repetition", "word triples that repeat within their reply"),
    "perplexity": Metric(
        "Perplexity", "of the references; lower is better", lambda sums: np.exp(_compute_mean(sums)), np.inf
    ),
}

REFERENCE_METRICS = ("f1", "rouge_l", "bleu2", "bleu4", "sacrebleu", "nist", "meteor", "ef1", "ef1_lower")
SPAN_METRICS = {
    "first_error_probability": Metric("First error", "p of a bad reply's first marked token; lower is better"),
    "error_probability": Metric("Error", "mean p of a bad reply's marked tokens; lower is better"),
    "unmarked_probability": Metric("Unmarked", "mean p of a bad reply's other tokens, which should not fall"),
    "pair_accuracy": Metric("Pair accuracy", "pairs whose good reply has the higher mean log p", is_rate=True),
    "divergence_accuracy": Metric(
        "Divergence accuracy", "pairs whose good token is likelier where they first differ", is_rate=True
    ),
}
# These need the model or the training data, so they are computed with the generations and reported where present.
_OPTIONAL_METRICS = SPAN_METRICS | {
    "flagged": Metric("Flagged", "replies in which the checker marks an error; lower is better", is_rate=True),
    "train_overlap": Metric(
        "Train overlap",
        "the count of examples whose prompt or exchange is in train",
        lambda sums: sums[:, 0],
        np.inf,
        resampled=False,
    ),
}


def get_metric(key: str) -> Metric:
    """Return the definition of `key`. A suffix after "/" names a span type or a checker."""
    name, _, suffix = key.partition("/")
    metric = (METRICS | _OPTIONAL_METRICS)[name]
    return metric._replace(label=f"{metric.label}: {suffix}") if suffix else metric


def list_metric_keys(present: Iterable[str]) -> list[str]:
    """Return the standard keys, then the optional ones among `present`."""
    present = sorted(set(present))
    return [*METRICS, *(key for name in _OPTIONAL_METRICS for key in present if key.partition("/")[0] == name)]
