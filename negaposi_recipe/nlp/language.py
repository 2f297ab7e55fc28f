"""Detects text outside a spaCy pipeline's language, where its entities are unreliable."""

import importlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from negaposi_recipe.nlp.resources import ResourceUnavailableError
from negaposi_recipe.nlp.segmentation import split_words
from negaposi_recipe.utils.filesystem import read_json

_CANDIDATE_LANGUAGES = "en de fr es it pt nl sv da nb fi pl cs ro hu tr id vi hr ca ru uk".split()  # noqa: SIM905
_SAMPLE_SIZE = 500


def get_stop_words(language: str) -> set[str]:
    return importlib.import_module(f"spacy.lang.{language}.stop_words").STOP_WORDS


def _count_scripts(words: Iterable[str]) -> Counter[str]:
    return Counter(unicodedata.name(word[0], "?").split()[0] for word in words if word[0].isalpha())


def is_foreign_language(texts: Sequence[str], language: str) -> bool:
    """Return whether most words are in another script, or another language's stop words clearly dominate.

    Text that has only names and numbers is not foreign.
    """
    sampled_texts = [text[:1000] for text in texts[:: len(texts) // _SAMPLE_SIZE + 1]]
    raw_words = [word for text in sampled_texts for word in text.split()]  # a run of Han characters counts once
    stop_words = get_stop_words(language)
    scripts, expected_scripts = _count_scripts(raw_words), _count_scripts(filter(None, stop_words))
    if 2 * sum(count for script, count in scripts.items() if script not in expected_scripts) > scripts.total():
        return True
    sampled_words = [word for text in sampled_texts for word in split_words(text)]
    stop_word_count = sum(word in stop_words for word in sampled_words)
    if stop_word_count >= 0.3 * len(sampled_words):
        return False
    lowercase = [word for word in raw_words if word.islower()]
    if len(lowercase) >= max(40, 4 * len(sampled_texts)) and stop_word_count < 0.08 * len(
        lowercase
    ):  # full sentences with almost no stop words
        return True
    matches_by_language = (
        [word for word in sampled_words if word in candidate_words]
        for candidate_words in map(get_stop_words, _CANDIDATE_LANGUAGES)
    )
    return any(
        len(set(matches)) >= 4 and len(matches) >= max(2 * stop_word_count, 0.2 * len(sampled_words))
        for matches in matches_by_language
    )


def check_language(texts: Sequence[str], pipeline: Path) -> None:
    language = read_json(pipeline / "meta.json")["lang"]
    if language != "xx" and is_foreign_language(texts, language):  # "xx" is spaCy's multilingual model
        raise ResourceUnavailableError(
            f"The text is not in the language of spacy_model ({language}). "
            "Set spacy_model to a spaCy model for the text's language."
        )
