"""Sample triplets for the report, with each token's probability under a model."""

from collections.abc import Sequence
from typing import Any

from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.generation.likelihood import compute_reply_logprobs
from negaposi_recipe.models.backbone import Backbone

SAMPLE_COUNT = 6


def select_samples(train: TripletDataset) -> list[dict[str, Any]]:
    """Prefer validation examples, and those that have negatives."""
    dataset = train.get_validation_dataset() or train
    indices = range(0, len(dataset), len(dataset) // (5 * SAMPLE_COUNT) + 1)
    samples = []
    for triplet in sorted((dataset[i] for i in indices), key=lambda triplet: not triplet.negatives)[:SAMPLE_COUNT]:
        replies = [("good", triplet.positive, [False] * len(triplet.positive))] if triplet.positive else []
        replies += [("bad", negative.tokens, negative.errors) for negative in triplet.negatives[:2]]
        lines = [
            {"kind": kind, "tokens": tokens, "pieces": dataset.tokenizer.decode_pieces(tokens), "errors": errors}
            for kind, tokens, errors in replies
        ]
        samples.append({"prompt": triplet.prompt.text, "tokens": triplet.prompt.tokens, "replies": lines})
    return samples


def add_probabilities(samples: Sequence[dict[str, Any]], model: Backbone, stage: str) -> None:
    for sample in samples:
        logprobs = compute_reply_logprobs(model, [(sample["tokens"], reply["tokens"]) for reply in sample["replies"]])
        for reply, values in zip(sample["replies"], logprobs, strict=True):
            reply[stage] = values.exp().tolist()
