"""Finds entities that a context does not contain, for the `unsupported` metric and the `entities` checker."""

import bisect
import re
from collections.abc import Iterable

from negaposi_recipe.nlp.analysis import TypedSpan, is_name
from negaposi_recipe.nlp.segmentation import split_words
from negaposi_recipe.types import Span

_ARTICLE = re.compile(r"^(the|an?) ", re.IGNORECASE)  # spaCy often counts it as part of a name
_MAX_COINCIDENTAL_PREFIX = 2  # characters; almost any context has a word with a prefix this short


def find_unsupported_entities(text: str, entities: Iterable[TypedSpan], context: str) -> list[Span]:
    """Return the spans of the `entities` in `text` whose words do not occur consecutively in `context`."""
    normalized_context, spans = f" {' '.join(split_words(context))} ", []
    for start, end, label in entities:
        entity = text[start:end].removesuffix("'s").removesuffix("’s")
        # spaCy can merge two names joined by "and" into one entity.
        names = " ".join(split_words(_ARTICLE.sub("", entity))).split(" and ")
        if is_name(entity, label) and any(name and f" {name} " not in normalized_context for name in names):
            spans.append((start, end))
    return spans


def find_first_wrong_span(text: str, span: Span, context: str) -> Span:
    """Return where the entity at `span` diverges from `context`: at "M" in "Ann Marsh", given "Ann Lee"."""
    start, end = span
    start = end - len(_ARTICLE.sub("", text[start:end]))
    normalized_context = f" {' '.join(split_words(context))}"

    def is_unsupported_prefix(stop: int) -> bool:
        return f" {' '.join(split_words(text[start:stop]))}" not in normalized_context

    prefix_length = bisect.bisect_left(range(start + 1, end + 1), True, key=is_unsupported_prefix)
    error_start = start + (prefix_length if prefix_length > _MAX_COINCIDENTAL_PREFIX else 0)
    if error_start == start and text[:start].endswith("The ") and "The" not in context.split():
        return start - len("The "), start + 1  # no continuation of "The" is supported
    return error_start, min(error_start + 1, end)
