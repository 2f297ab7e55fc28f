"""Entity lookup from knowledge triples, which finds titles that spaCy misses and types them by relation."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from negaposi_recipe.nlp.analysis import TypedSpan
from negaposi_recipe.types import Triple

_WORD = re.compile(r"\w+")
_MAX_NAME_WORDS = 10


def _iterate_names(triples: Iterable[Triple]) -> Iterator[tuple[str, str]]:
    for head, relation, tail in triples:
        for name, kind in (head, f"head of {relation}"), (tail, f"tail of {relation}"):
            yield name.partition(" (")[0].lower(), kind  # "Dune (novel)" is mentioned as "Dune"


class Gazetteer:
    def __init__(self, triples: Iterable[Triple]) -> None:
        # Reversed, so that each name's most frequent kind overwrites the others.
        self.kinds = dict(pair for pair, _ in reversed(Counter(_iterate_names(triples)).most_common()))

    def find_entities(self, text: str, triples: Sequence[Triple], recognized: Sequence[TypedSpan]) -> list[TypedSpan]:
        """Return non-overlapping entities. Names from `triples` and known titles take precedence over `recognized`."""
        retyped = [(start, end, self.kinds.get(text[start:end].lower(), kind)) for start, end, kind in recognized]
        known = sorted(
            [*_find_mentions(text, triples), *self._find_titles(text)], key=lambda entity: entity[0] - entity[1]
        )
        entities: list[TypedSpan] = []
        for start, end, kind in (*known, *retyped):
            if all(end <= other[0] or other[1] <= start for other in entities):
                entities.append((start, end, f"{kind}, lowercase" if text[start:end].islower() else kind))
        return entities

    def _find_titles(self, text: str) -> Iterator[TypedSpan]:
        """Yield known multi-word names capitalized at both ends, which excludes "it" and "the help"."""
        words = [(word.span(), word[0][0].isupper()) for word in _WORD.finditer(text)]
        for i, ((start, _), starts_capitalized) in enumerate(words):
            for (first, end), ends_capitalized in words[i + 1 : i + _MAX_NAME_WORDS] if starts_capitalized else ():
                if (ends_capitalized or text[first].isdigit()) and (kind := self.kinds.get(text[start:end].lower())):
                    yield start, end, kind


def _find_mentions(text: str, triples: Sequence[Triple]) -> Iterator[TypedSpan]:
    lowered = text.lower() if text.isascii() else "".join(letter.lower()[0] for letter in text)  # preserves offsets
    for name, kind in _iterate_names(triples):
        start = lowered.find(name) if len(name) > 2 or not name.isascii() else -1
        while start >= 0:
            end = start + len(name)
            if not any(c.isascii() and c.isalnum() for c in text[max(start - 1, 0) : start] + text[end : end + 1]):
                yield start, end, kind
            start = lowered.find(name, end)
