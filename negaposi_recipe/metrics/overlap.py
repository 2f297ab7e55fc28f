"""Overlap between a reply and its reference, computed with the reference libraries."""

import functools
import math
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import regex
from nltk.stem import PorterStemmer
from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer
from nltk.translate.bleu_score import sentence_bleu
from nltk.translate.meteor_score import single_meteor_score
from rapidfuzz.distance import Indel
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU

from negaposi_recipe.nlp.segmentation import UNSPACED, split_words

NIST_ORDER = 5
_NON_ASCII_TOKEN = regex.compile(rf"{UNSPACED}\p{{M}}*|[\p{{P}}--\p{{ASCII}}]", regex.V1)
_SENTENCES, _TREEBANK = PunktSentenceTokenizer(), NLTKWordTokenizer()  # untrained Punkt needs no download
_ROUGE = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=split_words))
_MAX_ROUGE_TABLE_SIZE = 10**6  # rouge-score's pure-Python LCS takes minutes on larger tables
_UNSPACED = regex.compile(rf"{UNSPACED}\p{{M}}*|[。、]")
_SACREBLEU = BLEU(effective_order=True)  # the flag does not affect the counts


def separate_non_ascii(text: str) -> str:
    """Put spaces around unspaced-script characters and non-ASCII punctuation, which the tokenizers do not split."""
    return (
        text
        if text.isascii()
        else _NON_ASCII_TOKEN.sub(r" \g<0> ", unicodedata.normalize("NFC", text).replace("’", "'"))
    )


def tokenize_text(text: str) -> list[str]:
    """Return lowercased tokens with punctuation, like NLTK's `word_tokenize`."""
    return [
        token for part in _SENTENCES.tokenize(separate_non_ascii(text).lower()) for token in _TREEBANK.tokenize(part)
    ]


def count_words(text: str) -> Counter[str]:
    return Counter(word for word in split_words(text) if word not in ("a", "an", "the"))


def compute_f1(reply: Counter[str], reference: Counter[str]) -> float:
    shared = (reply & reference).total()
    return 2 * shared / (reply.total() + reference.total()) if shared else 0.0


def compute_rouge_l(reply: str, reference: str) -> float:
    if len(reply) * len(reference) < _MAX_ROUGE_TABLE_SIZE:
        return _ROUGE.score(reference, reply)["rougeL"].fmeasure
    return Indel.normalized_similarity(split_words(reply), split_words(reference))  # equal to 2 * LCS / total length


def compute_bleu(reply: list[str], reference: list[str]) -> list[float]:
    """Return BLEU-2 and BLEU-4."""
    if set(list_ngrams(reply, 2)).isdisjoint(list_ngrams(reference, 2)):  # NLTK's result is below 1e-70
        return [0.0, 0.0]
    with warnings.catch_warnings(action="ignore"):  # NLTK recommends smoothing
        return sentence_bleu([reference], reply, [(1 / 2,) * 2, (1 / 4,) * 4])


def compute_sacrebleu_counts(reply: str, reference: str) -> list[int]:
    score = _SACREBLEU.sentence_score(_UNSPACED.sub(r" \g<0> ", reply), [_UNSPACED.sub(r" \g<0> ", reference)])
    return [*score.counts, *score.totals, score.sys_len, score.ref_len]


class Meteor:
    """NLTK's METEOR, with stems and synsets cached."""

    def __init__(self, wordnet: Any) -> None:
        self.stemmer = SimpleNamespace(stem=functools.cache(PorterStemmer().stem))
        self.wordnet = SimpleNamespace(synsets=functools.cache(wordnet.synsets))

    def __call__(self, reply: list[str], reference: list[str]) -> float:
        return single_meteor_score(reference, reply, stemmer=self.stemmer, wordnet=self.wordnet)


def list_ngrams(items: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*(items[i:] for i in range(n)), strict=False))


def compute_nist_counts(replies: list[list[str]], references: list[list[str]]) -> list[list[float]]:
    """Return each reply's sums for corpus NIST. NLTK returns only the total, and fails on short replies."""
    orders = range(1, NIST_ORDER + 1)
    frequency = Counter(gram for reference in references for n in orders for gram in list_ngrams(reference, n))
    frequency[()] = sum(map(len, references))
    rows = []
    for reply, reference in zip(replies, references, strict=True):
        information = [0.0] * NIST_ORDER
        for n in orders:
            if not (shared := Counter(list_ngrams(reply, n)) & Counter(list_ngrams(reference, n))):
                break
            information[n - 1] = sum(k * math.log2(frequency[g[:-1]] / frequency[g]) for g, k in shared.items())
        rows.append([*information, *(max(len(reply) - n + 1, 0) for n in orders), len(reply), len(reference)])
    return rows
