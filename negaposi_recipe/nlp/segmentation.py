"""Word and sentence segmentation, for any script."""

import unicodedata
from itertools import pairwise

import regex

from negaposi_recipe.types import Span

# Scripts without spaces between words are split into characters.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]"
_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|{LETTER}+", regex.V1)
_ABBREVIATION = r"\b(?:\p{Lu}|\p{L}\.\p{L}|(?i:mr|mrs|ms|dr|st|jr|sr|vs|vol|mt|prof|bros|inc))"
_SENTENCE_END = regex.compile(
    rf"""(?:[!?…]|(?<!{_ABBREVIATION})\.)["'”’)]*(?=\s)|[。！？]++[」』）]*|(?<=\S)(?=[ \t]*\n)"""
)


def split_words(text: str) -> list[str]:
    """Return the lowercased words of `text`, without punctuation."""
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether the words of `phrase` occur consecutively in `text`."""
    return f" {' '.join(split_words(phrase))} " in f" {' '.join(split_words(text))} "


def trim_span(text: str, start: int, end: int) -> Span:
    """Return the span without leading and trailing whitespace."""
    substring = text[start:end]
    start += len(substring) - len(substring.lstrip())
    return start, start + len(substring.strip())


def split_sentences(text: str) -> list[Span]:
    boundaries = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    return [trim_span(text, start, end) for start, end in pairwise(boundaries) if _WORD.search(text, start, end)]
