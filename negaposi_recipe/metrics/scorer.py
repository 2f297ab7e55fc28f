"""Computes each metric's per-reply sums, with a signature that identifies comparable scores."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from negaposi_recipe.metrics.definitions import (
    DEFINITIONS_VERSION,
    REFERENCE_METRICS,
    get_metric,
    list_metric_keys,
)
from negaposi_recipe.metrics.rows import Row, compute_rows_digest, strip_speaker_tags
from negaposi_recipe.nlp import resources
from negaposi_recipe.nlp.analysis import TypedSpan
from negaposi_recipe.nlp.language import check_language
from negaposi_recipe.nlp.segmentation import split_words
from negaposi_recipe.nlp.support import find_unsupported_entities
from negaposi_recipe.types import Span
from negaposi_recipe.utils.filesystem import compute_digest, read_json, write_json
from negaposi_recipe.utils.logging import log_info, track_progress
lazy from negaposi_recipe.metrics import overlap  # NLTK is slow to import

ENTITY_METRICS = ("ef1", "ef1_lower", "unsupported")
MetricSums = dict[str, Sequence[Sequence[float]]]  # metric -> [replies][sums]


@dataclass
class Scores:
    """The scores of one split. Its field names are the keys of `scores/<split>.json`."""

    numbers: MetricSums
    unsupported: list[list[Span]]  # per prediction, after speaker tags are stripped
    missing: dict[str, str]  # for each metric that a missing resource disables, the reason
    signature: dict[str, Any]
    rows: str  # a digest of the scored rows

    def get_values(self) -> dict[str, float | None]:
        totals = {name: get_metric(name).aggregate(np.sum(rows, 0)[None])[0] for name, rows in self.numbers.items()}
        return {
            name: float(totals[name]) if math.isfinite(totals.get(name, math.nan)) else None
            for name in list_metric_keys(totals)
        }

    def save(self, path: Path) -> None:
        write_json(path, asdict(self), indent=None)

    @staticmethod
    def load(path: Path, rows: Sequence[Row]) -> Scores | None:
        """Return the stored scores if they were computed from exactly these `rows`, else None."""
        stored = read_json(path) if path.exists() else {}
        return Scores(**stored) if stored.get("rows") == compute_rows_digest(rows) else None


def _build_mean_sums(values: Iterable[float | None]) -> list[tuple[float, float]]:
    """Return a (sum, count) pair per reply. None values are excluded from the mean."""
    return [(0, 0) if value is None else (float(value), 1) for value in values]


def _find_resource(find: Callable[[], Path]) -> Path | str:
    try:
        return find()
    except resources.ResourceUnavailableError as error:
        return str(error)


class Scorer:
    def __init__(self, spacy_model: str = resources.SPACY_MODEL, wordnet: str | None = None) -> None:
        self._spacy_model, self._wordnet = spacy_model, wordnet

    @functools.cached_property
    def spacy(self) -> Path | str:
        """The pipeline's directory, or the reason why it is unavailable."""
        return _find_resource(lambda: resources.find_spacy_model(self._spacy_model))

    @functools.cached_property
    def wordnet(self) -> Path | str:
        return _find_resource(lambda: resources.find_wordnet(self._wordnet))

    def log_missing_resources(self) -> None:
        for names, resource in (", ".join(ENTITY_METRICS), self.spacy), ("meteor", self.wordnet):
            if isinstance(resource, str):
                log_info(f"Not available: {names}. {resource}")

    def get_signature(self) -> dict[str, Any]:
        return {
            "definitions": DEFINITIONS_VERSION,
            **{name: version(name) for name in ("nltk", "rouge-score", "sacrebleu", "spacy")},
            "spacy_model": resources.get_spacy_model_version(self.spacy) if isinstance(self.spacy, Path) else None,
            "wordnet": resources.get_wordnet_version(self.wordnet) if isinstance(self.wordnet, Path) else None,
        }

    def __call__(self, raw_rows: Sequence[Row]) -> Scores:
        rows = [
            row._replace(prediction=strip_speaker_tags(row.prediction), reference=strip_speaker_tags(row.reference))
            for row in raw_rows
        ]
        numbers, missing = self._score_overlap(rows) | _score_degeneracy(rows), {}
        unsupported_spans: list[list[Span]] = [[] for _ in rows]
        if isinstance(self.wordnet, str):
            missing["meteor"] = self.wordnet
        try:
            if isinstance(self.spacy, str):
                raise resources.ResourceUnavailableError(self.spacy)
            check_language([row.reference or row.prediction for row in rows], self.spacy)
            numbers |= _score_entities(rows, resources.load_spacy(self.spacy, "entities"), unsupported_spans)
        except resources.ResourceUnavailableError as error:
            missing |= dict.fromkeys(ENTITY_METRICS, str(error))
        for name in numbers.keys() & REFERENCE_METRICS if not all(row.reference for row in rows) else ():
            numbers[name] = [
                [value * bool(row.reference) for value in sums] for row, sums in zip(rows, numbers[name], strict=True)
            ]
            if not any(row.reference for row in rows):
                del numbers[name]
        for name in {name for row in rows for name in row.sums or ()}:
            numbers[name] = [(row.sums or {}).get(name, (0, 0)) for row in rows]
        test_set = {
            "references": compute_digest(row.reference for row in rows),
            "knowledge": compute_digest(row.knowledge for row in rows) if "kf1" in numbers else None,
            "replies": len(rows),
        }
        return Scores(
            numbers,
            unsupported_spans,
            missing,
            self.get_signature() | {"test_set": test_set},
            compute_rows_digest(raw_rows),
        )

    def _score_overlap(self, rows: Sequence[Row]) -> MetricSums:
        tokenize_text, count_words = functools.cache(overlap.tokenize_text), functools.cache(overlap.count_words)
        replies, references = (
            [tokenize_text(row.prediction) for row in rows],
            [tokenize_text(row.reference) for row in rows],
        )
        bleu2, bleu4 = zip(*map(overlap.compute_bleu, replies, references, strict=True), strict=True)
        numbers: MetricSums = {
            "f1": _build_mean_sums(
                overlap.compute_f1(count_words(row.prediction), count_words(row.reference)) for row in rows
            ),
            "rouge_l": _build_mean_sums(overlap.compute_rouge_l(row.prediction, row.reference) for row in rows),
            "bleu2": _build_mean_sums(bleu2),
            "bleu4": _build_mean_sums(bleu4),
            "sacrebleu": [overlap.compute_sacrebleu_counts(row.prediction, row.reference) for row in rows],
            "nist": overlap.compute_nist_counts(replies, references),
        }
        if isinstance(self.wordnet, Path):
            meteor = overlap.Meteor(resources.load_wordnet(self.wordnet))
            numbers["meteor"] = _build_mean_sums(map(meteor, replies, references, strict=True))
        if any(row.knowledge for row in rows):
            pairs = [
                (count_words(row.prediction), count_words(row.knowledge)) if row.knowledge else None for row in rows
            ]
            grounded = [pair and overlap.compute_f1(*pair) for pair in pairs]
            numbers["kf1"] = _build_mean_sums(value or 0 for value in grounded)
            numbers["kf1_grounded"] = _build_mean_sums(grounded)
            numbers["copied"] = _build_mean_sums(
                pair and bool(pair[0]) and pair[0].keys() <= pair[1].keys() for pair in pairs
            )
        return numbers


def _score_degeneracy(rows: Sequence[Row]) -> MetricSums:
    replies = [split_words(row.prediction) for row in rows]
    seen: set[tuple[str, ...]] = set()
    distinct = []
    for reply in replies:
        before = len(seen)
        seen.update(pairs := overlap.list_ngrams(reply, 2))
        distinct.append((len(seen) - before, len(pairs)))
    all_trigrams = (overlap.list_ngrams(reply, 3) for reply in replies)
    return {
        "length": _build_mean_sums(map(len, replies)),
        "empty": _build_mean_sums(not row.prediction for row in rows),
        "cut_off": _build_mean_sums(None if row.finished is None else not row.finished for row in rows),
        "distinct2": distinct,
        "repetition": _build_mean_sums(
            1 - len(set(trigrams)) / len(trigrams) if trigrams else 0 for trigrams in all_trigrams
        ),
        "perplexity": [(row.reference_nll, row.reference_tokens) for row in rows],
    }


def _score_entities(rows: Sequence[Row], nlp: Any, unsupported_spans: list[list[Span]]) -> MetricSums:
    """Score the entity metrics and fill `unsupported_spans`. spaCy dominates the cost, so it skips unneeded texts."""
    entities: dict[str, list[TypedSpan]] = {}

    def find_entities(texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in entities]
        for text, doc in zip(
            new, track_progress(nlp.pipe(new, batch_size=256), "Scoring", total=len(new)), strict=True
        ):
            entities[text] = [(entity.start_char, entity.end_char, entity.label_) for entity in doc.ents]

    def count_entity_words(text: str) -> Any:
        return overlap.count_words(" ".join(text[start:end] for start, end, _ in entities[text]))

    numbers: MetricSums = {}
    for metric, transform in ("ef1", str), ("ef1_lower", str.lower):
        pairs = [(transform(row.prediction), transform(row.reference)) for row in rows]
        find_entities(reference for _, reference in pairs)
        find_entities(reply for reply, reference in pairs if entities[reference])
        numbers[metric] = _build_mean_sums(
            overlap.compute_f1(count_entity_words(a), count_entity_words(b)) if entities[b] else None for a, b in pairs
        )
    find_entities(row.prediction for row in rows if row.knowledge)
    for row, spans in zip(rows, unsupported_spans, strict=True):
        if row.knowledge:
            spans += find_unsupported_entities(
                row.prediction, entities[row.prediction], f"{row.prompt} {row.knowledge}"
            )
    numbers["unsupported"] = _build_mean_sums(
        bool(spans) if row.knowledge else None for row, spans in zip(rows, unsupported_spans, strict=True)
    )
    return numbers
