"""Eq. 4 on a transformers model, written without this package: the reference of the tests and benchmarks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from negaposi_recipe.types import Triplet


class PaddedRows(NamedTuple):
    """Padded on the right. The last three are aligned with the position that predicts each token."""

    inputs: Tensor
    labels: Tensor  # -100 outside the reply
    errors: Tensor
    weights: Tensor


def _pad_rows(sequences: list[tuple[list[int], list[int], list[bool], float]], device: torch.device) -> PaddedRows:
    columns: list[list[Tensor]] = [[], [], [], []]
    for prompt, reply, errors, weight in sequences:
        skip = len(prompt) - 1
        values = prompt + reply[:-1], [-100] * skip + reply, [False] * skip + errors, [weight] * (skip + len(reply))
        for column, value in zip(columns, values, strict=True):
            column.append(torch.tensor(value))
    padded = (pad_sequence(c, batch_first=True, padding_value=p) for c, p in zip(columns, (0, -100, 0, 0), strict=True))
    return PaddedRows(*(tensor.to(device) for tensor in padded))


def _list_positives(triplets: Sequence[Triplet]) -> list[Any]:
    return [(t.prompt.tokens, t.positive, [False] * len(t.positive), 1.0) for t in triplets]


def _list_negatives(triplets: Sequence[Triplet]) -> list[Any]:
    return [(t.prompt.tokens, n.tokens, n.errors, 1 / len(t.negatives)) for t in triplets for n in t.negatives]


def compute_unlikelihood(log_p: Tensor) -> Tensor:
    return -torch.log1p(-log_p.exp().clamp(max=1 - 1e-7))


def compute_three_pass_loss(model: Any, triplets: Sequence[Triplet], loss: Any, softmax_dtype: Any = None) -> Tensor:
    """Return the summed loss from a padded pass for each of y+, y- and the decoy, with all logits."""

    def compute_logprobs(rows: PaddedRows) -> Tensor:
        # With padding on the right, the causal mask is all that is needed.
        logits = model(rows.inputs, use_cache=False).logits.flatten(0, 1).to(softmax_dtype or model.dtype)
        return -cross_entropy(logits, rows.labels.flatten(), reduction="none").view_as(rows.labels)

    total = loss.posi * -compute_logprobs(_pad_rows(_list_positives(triplets), model.device)).sum()
    if negatives := _list_negatives(triplets):
        rows = _pad_rows(negatives, model.device)
        negative, decoy = compute_logprobs(rows), compute_logprobs(rows)
        total += (
            loss.nega
            * (rows.weights * torch.where(rows.errors, compute_unlikelihood(negative), -loss.kept * negative)).sum()
        )
        total += loss.error * -(rows.weights * decoy)[rows.errors].sum()
    return total


def pad_triplets(triplets: Sequence[Triplet]) -> PaddedRows:
    """Return one row for each y+, then one for each y-."""
    return _pad_rows(_list_positives(triplets) + _list_negatives(triplets), torch.device("cpu"))


def compute_varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, layout: Any
) -> Tensor:
    """What variable-length FlashAttention computes with `causal=True`, from a dense mask and static shapes."""
    queries, keys = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
    query_offsets, key_offsets = layout.query_offsets.long(), layout.key_offsets.long()
    segments = torch.searchsorted(query_offsets, queries, right=True) - 1
    last_keys = key_offsets[segments + 1] - (query_offsets[segments + 1] - queries)
    mask = (keys >= key_offsets[segments, None]) & (keys <= last_keys[:, None])
    mask &= last_keys[:, None] - keys < (window or len(k))
    return scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), mask, dropout, enable_gqa=True
    ).transpose(0, 1)
