"""How likely a model finds held-out bad replies and their marked errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Prefix

from negaposi_recipe.data.alignment import tokenize_example
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.generation.likelihood import compute_reply_logprobs
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.types import Example, Negative, TokenizedNegative

Sums = dict[str, list[float]]  # a numerator and a denominator per metric


def compute_span_sums(model: Backbone, tokenizer: ChatTokenizer, examples: Sequence[Example]) -> list[Sums]:
    """Return each example's sums over its bad replies, overall and as `metric/type` for each span type."""
    triplets = {
        index: tokenize_example(tokenizer, e, e.rejected)
        for index, e in enumerate(examples)
        if e.rejected and tokenizer.fits_context(e)
    }
    pairs = [
        (t.prompt.tokens, reply)
        for t in triplets.values()
        if t.negatives
        for reply in (t.positive, *(n.tokens for n in t.negatives))
        if reply
    ]
    logprobs = (values.numpy() for values in compute_reply_logprobs(model, pairs))
    results: list[Sums] = [{} for _ in examples]
    for index, triplet in triplets.items():
        good = next(logprobs) if triplet.positive and triplet.negatives else None
        for negative in triplet.negatives:
            bad, errors = next(logprobs), np.array(negative.errors)
            values = _score_errors(bad, errors)
            if not errors.all():
                values["unmarked_probability"] = np.exp(bad[~errors]).mean()
            if good is not None:
                position = Prefix.similarity(triplet.positive, negative.tokens)
                values |= {
                    "pair_accuracy": good.mean() > bad.mean(),
                    "divergence_accuracy": good[position] > bad[position],
                }
            for label, typed_errors in _split_by_label(tokenizer, examples[index], negative):
                values |= {f"{key}/{label}": value for key, value in _score_errors(bad, typed_errors).items()}
            for key, value in values.items():
                total, count = results[index].get(key, (0.0, 0))
                results[index][key] = [round(total + float(value), 7), count + 1]
    return results


def compute_span_means(model: Backbone, dataset: TripletDataset) -> dict[str, float | None]:
    """Return the metrics of the dataset's own bad replies, from 0 to 100."""
    totals: dict[str, Any] = defaultdict(float)
    for sums in compute_span_sums(model, dataset.tokenizer, dataset.examples):
        for key, values in sums.items():
            totals[key] += np.array(values)
    return {key: float(100 * total / count) for key, (total, count) in totals.items()}


def _score_errors(logprobs: np.ndarray, errors: np.ndarray) -> dict[str, Any]:
    probabilities = np.exp(logprobs[errors])
    return {"first_error_probability": probabilities[0], "error_probability": probabilities.mean()}


def _split_by_label(
    tokenizer: ChatTokenizer, example: Example, negative: TokenizedNegative
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each span type of `negative` with the mask of its error tokens."""
    reply = negative.negative
    for label in sorted(set(reply.labels or ()) - {""}):
        spans = [span for span, other in zip(reply.spans or (), reply.labels or (), strict=True) if other == label]
        for typed in tokenize_example(tokenizer, example, [Negative(reply.text, spans, reply.message)]).negatives:
            yield label, np.array([False] * (len(negative.tokens) - len(typed.tokens)) + typed.errors)
