"""Checkers that find errors even in a tiny random model's replies."""

import re


def mark_vowels(examples, replies):
    return [[match.span() for match in re.finditer("[ae]", reply)] for reply in replies]


class WordChecker:
    def __call__(self, examples, replies):
        return [[match.span() for match in re.finditer(r"\bis\b", reply)] for reply in replies]


def mark_out_of_range(examples, replies):
    return [[(0, len(reply) + 1)] for reply in replies]
