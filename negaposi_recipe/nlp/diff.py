"""Error spans from a word-level diff of a bad reply against the good reply."""

import unicodedata
from itertools import pairwise

import regex
from rapidfuzz.distance import Levenshtein

from negaposi_recipe.nlp.segmentation import LETTER
from negaposi_recipe.types import Span

# "don't", "1,200.5" and "Jean-Luc" are one token each; any other visible character is its own token.
# A newline with its indentation is a token too, because it is significant in code.
_TOKEN = regex.compile(rf"{LETTER}+(?:(?:['’-]|(?<=\d)[.,:](?=\d)){LETTER}+)*|\n[ \t]*(?=\S)|(?!\s)\X", regex.V1)
# Unrelated English sentences share these by chance. Lowercase words under three letters are treated alike.
_STOP_WORDS = frozenset(
    "a an the and or but of to in on at by for with from as is are was were be it its this that i you he she "  # noqa: SIM905
    "we they my your not do did have has had so".split()
)
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_LONG_GAP_LENGTH = 3  # tokens
Match = tuple[int, int, int]  # start in the good reply, start in the bad one, length


def find_error_spans(good: str, bad: str) -> list[Span]:
    """Return the character spans of `bad` that differ from `good`. An empty span marks a deletion."""
    tokens = list(_TOKEN.finditer(bad))
    good_tokens, bad_tokens = (
        [_normalize_token(token[0]) for token in side] for side in (_TOKEN.finditer(good), tokens)
    )
    if good_tokens == bad_tokens:  # only whitespace or quote style differs
        return []
    matches = [(m.a, m.b, m.size) for m in Levenshtein.opcodes(good_tokens, bad_tokens).as_matching_blocks() if m.size]
    matches = _drop_coincidental_matches(matches, good_tokens, bad_tokens)
    spans = []
    for (a, b, size), (next_a, next_b, _) in zip(
        [(0, 0, 0), *matches], [*matches, (len(good_tokens), len(bad_tokens), 0)], strict=True
    ):
        if next_b > b + size:
            spans.append((tokens[b + size].start(), tokens[next_b - 1].end()))
        elif next_a > a + size:
            offset = tokens[next_b].start() if next_b < len(tokens) else len(bad)
            spans.append((offset, offset))
    return spans


def _normalize_token(token: str) -> str:
    return unicodedata.normalize("NFC", token).translate(_STRAIGHT_QUOTES)


def _select_words(tokens: list[str]) -> list[str]:
    return [token.lower() for token in tokens if token[0].isalnum()]


def _count_words(tokens: list[str]) -> int:
    """Count words, with a run of capitalized words counted as one."""
    capitals = [token[0].isupper() for token in tokens if token[0].isalnum()]
    return sum(not (before and capital) for before, capital in pairwise([False, *capitals]))


def _drop_coincidental_matches(matches: list[Match], good_tokens: list[str], bad_tokens: list[str]) -> list[Match]:
    shared = [_select_words(bad_tokens[b : b + size]) for _, b, size in matches]
    content_word_counts = [
        sum(word not in _STOP_WORDS and not (len(word) < 3 and word.islower()) for word in words) for words in shared
    ]
    shared_count, min_length = sum(map(len, shared)), min(_count_words(good_tokens), _count_words(bad_tokens))
    has_phrase = any(len(words) >= 3 and n for words, n in zip(shared, content_word_counts, strict=True))
    scattered = not any(content_word_counts) and sum(map(bool, shared)) > 1 and 3 <= shared_count <= min_length / 2
    if not has_phrase and (3 * shared_count < min_length or not shared_count or scattered):
        return []  # an unrelated reply

    bounded_matches = [(0, 0, 0), *matches, (len(good_tokens), len(bad_tokens), 0)]
    gap_lengths = [max(after[0] - a - size, after[1] - b - size) for (a, b, size), after in pairwise(bounded_matches)]
    return [
        match
        for i, match in enumerate(matches)
        if min(gap_lengths[i], gap_lengths[i + 1]) < _LONG_GAP_LENGTH
        or len(shared[i]) > (1 if content_word_counts[i] else 2)
    ]
