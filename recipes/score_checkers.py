"""Measures checkers against the error labels of a dataset's validation split.

    python recipes/score_checkers.py --config defacto.yaml --checkers entities,nli

Each checker reads every bad reply that has a marked error, and its correction, without the good reply as a source.
A reply is flagged if it gets a mark. A mark is correct, and a labeled span is found, if one overlaps the other.
"""

import argparse
from collections.abc import Sequence

import numpy as np

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.checkers import Checker, build_checker, run_checker
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.sources import load_corpus
from negaposi_recipe.metrics.definitions import Metric
from negaposi_recipe.metrics.statistics import bootstrap_metrics
from negaposi_recipe.nlp.diff import find_error_spans
from negaposi_recipe.reporting.tables import (
    format_estimate_with_interval,
    format_table,
)
from negaposi_recipe.types import Example, Negative, Span, sample_examples
from negaposi_recipe.utils.device import resolve_device
from negaposi_recipe.utils.errors import UserError, handle_cli_errors

COLUMNS = ("Reply precision", "Reply recall", "Corrections flagged", "Span precision", "Span recall")


def count_overlapping(spans: Sequence[Span], others: Sequence[Span]) -> int:
    """Count the `spans` that overlap one of `others`. An empty span covers the next character."""
    return sum(any(a < max(d, c + 1) and c < max(b, a + 1) for c, d in others) for a, b in spans)


def score_checker(checker: Checker, pairs: list[tuple[Example, Negative]]) -> list[str]:
    sources = [example._replace(response="") for example, _ in pairs]
    bad = run_checker(checker, sources, [negative.text for _, negative in pairs])
    good = run_checker(checker, sources, [example.response for example, _ in pairs])
    sums = [  # a numerator and a denominator per column
        [
            (bool(marks), bool(marks) + bool(false_marks)),
            (bool(marks), 1),
            (bool(false_marks), 1),
            (count_overlapping(marks, labels), len(marks)),
            (count_overlapping(labels, marks), len(labels)),
        ]
        for (_, (_, labels, *_)), (_, marks, *_), (_, false_marks, *_) in zip(pairs, bad, good, strict=True)
    ]
    (estimates,) = bootstrap_metrics(
        [dict(zip(COLUMNS, np.array(sums, float).transpose(1, 0, 2), strict=True))],
        [example.dialogue_id for example in sources],
        metrics={name: Metric(name, "") for name in COLUMNS},
    )
    return [format_estimate_with_interval(estimates.get(column)) for column in COLUMNS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", required=True, help="names the data; eval.max_examples limits it")
    parser.add_argument("--checkers", type=lambda text: text.split(","), default=["entities", "nli"], metavar="A,B")
    arguments, overrides = parser.parse_known_args()
    config = load_config(arguments.config, overrides)
    corpus = load_corpus(config.dataset.source, config.dataset.split_seed or 0, ReadOptions.from_config(config))
    pairs = [
        (example, negative._replace(spans=spans))
        for example in sample_examples(corpus.splits.get("valid", []), config.eval.max_examples)
        for negative in example.rejected
        if example.response
        and (spans := find_error_spans(example.response, negative.text) if negative.spans is None else negative.spans)
    ]
    if not pairs:
        raise UserError("The validation split must have bad replies with corrections.")
    examples, device = [example for example, _ in pairs], resolve_device(config.device)
    rows = [
        [name, *score_checker(build_checker(name, config.spacy_model, examples, device, "--checkers"), pairs)]
        for name in arguments.checkers
    ]
    print(format_table([f"{len(pairs)} pairs", *COLUMNS], rows, "pipe"))


if __name__ == "__main__":
    with handle_cli_errors():
        main()
