"""Checkers, which mark the errors in generated replies."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from negaposi_recipe.config.instantiation import import_callable
from negaposi_recipe.data.classifiers import NLI_MODEL, ModelChecker
from negaposi_recipe.data.triplets import has_valid_spans
from negaposi_recipe.nlp.language import check_language
from negaposi_recipe.nlp.resources import find_spacy_model, load_spacy
from negaposi_recipe.nlp.support import find_first_wrong_span, find_unsupported_entities
from negaposi_recipe.types import Example, Negative, Span
from negaposi_recipe.utils.errors import UserError

_CONJUNCT = re.compile(r"(.+?)(?: and |$)", re.DOTALL)
# Takes examples and one reply to each, and returns the error spans of each reply.
Checker = Callable[[Sequence[Example], Sequence[str]], Sequence[Sequence[Span]]]


class EntityChecker:
    """Marks the first wrong character of each entity that is in neither the context nor the good reply."""

    def __init__(self, spacy_model: str, examples: Sequence[Example]) -> None:
        directory = find_spacy_model(spacy_model)
        check_language([example.response for example in examples], directory)
        self.nlp = load_spacy(directory, "entities")

    def __call__(self, examples: Sequence[Example], replies: Sequence[str]) -> list[list[Span]]:
        errors = []
        for example, reply, doc in zip(examples, replies, self.nlp.pipe(replies, batch_size=256), strict=True):
            context = f"{example.context}\n{example.response}"
            entities = [  # split "Ann Lee and Bo Marsh", so that a name is marked instead of "and"
                (*name.span(1), entity.label_)
                for entity in doc.ents
                for name in _CONJUNCT.finditer(reply, entity.start_char, entity.end_char)
            ]
            spans = find_unsupported_entities(reply, entities, context)
            errors.append([find_first_wrong_span(reply, span, context) for span in spans])
        return errors


def build_checker(
    name: str,
    spacy_model: str,
    examples: Sequence[Example],
    device: torch.device | None = None,
    key: str = "mining.checker",
) -> Checker:
    """Build the checker `name`: built in, a model, or a dotted path. Errors name the config key `key`."""
    if name == "entities":
        return EntityChecker(spacy_model, examples)
    if name == "nli" or "/" in name or Path(name).is_dir():
        return ModelChecker(NLI_MODEL if name == "nli" else name, device or torch.device("cpu"))
    if "." not in name:
        raise UserError(f"{key} must be entities, nli, a model's directory or Hub id, or a dotted path; got {name}.")
    return import_callable(name, key)


def run_checker(
    checker: Checker, examples: Sequence[Example], replies: Sequence[str], key: str = "mining.checker"
) -> list[Negative]:
    """Return each reply with the checker's spans, validated."""
    span_lists = checker(examples, replies)
    if isinstance(span_lists, Sequence) and len(span_lists) == len(replies):
        negatives = list(map(Negative, replies, span_lists, strict=True))
        if all(map(has_valid_spans, negatives)):
            return [Negative(text, [(int(a), int(b)) for a, b in spans or ()]) for text, spans, *_ in negatives]
    raise UserError(f"{key} must return a list for each reply, of (start, end) ranges that lie in it.")
