"""Splits the sequences of a step into microbatches of bounded memory, keeping shared prefixes together."""

from collections.abc import Sequence
from itertools import pairwise

from rapidfuzz.distance import Prefix

from negaposi_recipe.data.packing import ScoredSequence

_MAX_KEYS_PER_TOKEN = 8  # attention copies each path's keys; at this ratio they need about as much as the nodes
_OVERSIZE_FACTOR = 1.25  # lets the replies to a prompt that nearly fills a microbatch share that prompt
_RECOMPUTE_PENALTY = 8  # unused capacity is accepted to avoid recomputing an eighth as many tokens


def split_microbatches(
    sequences: Sequence[ScoredSequence], max_tokens: int, shares_prefixes: bool = True
) -> list[list[ScoredSequence]]:
    """Split `sequences` into groups whose trees have at most `max_tokens` nodes.

    If `shares_prefixes` is False, the limit applies to the tree's paths as padded rows.
    A sequence is never split, so a group may have `_OVERSIZE_FACTOR` times the nodes of its first sequence.
    """
    ordered = sorted(sequences, key=lambda sequence: sequence.inputs)
    shared = [0, *(Prefix.similarity(a.inputs, b.inputs) for a, b in pairwise(ordered))]
    groups, start = [], 0
    while start < len(ordered):
        node_count = key_count = max_length = len(ordered[start].inputs)
        path_count = 1
        limit, scores = max(max_tokens, _OVERSIZE_FACTOR * node_count), {}
        for stop in range(start + 1, len(ordered)):
            scores[stop] = node_count - _RECOMPUTE_PENALTY * shared[stop]
            length, extends_previous = len(ordered[stop].inputs), shared[stop] == len(ordered[stop - 1].inputs)
            node_count += length - shared[stop]
            key_count += length - shared[stop] * extends_previous
            path_count, max_length = path_count + (not extends_previous), max(max_length, length)
            if (
                node_count if shares_prefixes else path_count * max_length
            ) > limit or key_count > _MAX_KEYS_PER_TOKEN * limit:
                stop = max(reversed(scores), key=scores.__getitem__)
                break
        else:
            stop = len(ordered)
        groups.append(ordered[start:stop])
        start = stop
    return groups
