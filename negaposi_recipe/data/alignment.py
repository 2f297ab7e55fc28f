"""Tokenizes an example with its negatives, and maps their error spans to tokens."""

import bisect
from collections.abc import Sequence

from rapidfuzz.distance import Prefix

from negaposi_recipe.data.replies import get_good_reply
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.nlp.diff import find_error_spans
from negaposi_recipe.types import Example, Negative, Prompt, Span, TokenizedNegative, Triplet
from negaposi_recipe.utils.errors import UserError


def mark_error_tokens(
    offsets: Sequence[Span], spans: Sequence[Span], weights: Sequence[float] | None, shared_length: int
) -> list[float]:
    """Return each token's largest weight among the `spans` that it overlaps, or 0.

    The first `shared_length` tokens get 0, because y+ has the same tokens there.
    """
    starts, ends = zip(*offsets, strict=True)
    token_weights = [0.0] * len(offsets)
    for (start, end), weight in zip(spans, weights or [1.0] * len(spans), strict=True):
        first = bisect.bisect_right(ends, start)
        stop = bisect.bisect_left(starts, end) if end > start else first + 1  # an empty span marks the next token
        if stop == shared_length:  # "cat" for "cats": the error is the token after the shared prefix
            stop += 1
        for index in range(max(first, shared_length), min(stop, len(offsets))):
            token_weights[index] = max(token_weights[index], weight)
    return token_weights


def tokenize_example(tokenizer: ChatTokenizer, example: Example, replies: Sequence[Negative]) -> Triplet:
    """Return the triplet of `example` with the negatives `replies`, fitted to `max_seq_len`."""
    replies = [r._replace(spans=find_error_spans(example.response, r.text)) if r.spans is None else r for r in replies]
    good, *encoded = (tokenizer.encode_reply(example, reply) for reply in (get_good_reply(example), *replies))
    # Replies that leave the prompt at different tokens all continue from the earliest of those.
    trim = max(item.prompt_trim for item in [good] * bool(example.response or not encoded) + encoded)
    prompt_tail = _encode_prompt(tokenizer, example, 1).tokens[-trim:] if trim else []
    positive = prompt_tail[: trim - good.prompt_trim] + good.tokens if example.response else []
    negatives, notes = [], []
    for reply, item in zip(replies, encoded, strict=True):
        tokens, offsets = (
            prompt_tail[: trim - item.prompt_trim] + item.tokens,
            [(-1, -1)] * (trim - item.prompt_trim) + item.offsets,
        )
        weights = mark_error_tokens(offsets, item.spans, reply.weights, Prefix.similarity(positive, tokens))
        if any(weights):
            negatives.append(
                TokenizedNegative(
                    tokens, [*map(bool, weights)], reply, [w or 1.0 for w in weights] if reply.weights else None
                )
            )
        elif not find_error_spans(example.response, reply.text):
            notes.append(
                "identical pairs" + (", apart from their error marks (see dataset.marks)" if reply.spans else "")
            )
        else:
            notes.append(
                "negatives left out: "
                + ("the good reply has the marked tokens too" if reply.spans else "nothing is marked")
            )

    reserved = len(positive) or tokenizer.count_reserved_tokens(example)
    if tokenizer.data_version == 1:  # the prompt makes room for every negative that can fit
        lengths = sorted({len(n.tokens) for n in negatives if len(n.tokens) > reserved}, reverse=True)
        reserved = next((length for length in lengths if tokenizer.encode_prompt(example, length)), reserved)
        negatives = [negative for negative in negatives if len(negative.tokens) <= reserved]
    prompt = _encode_prompt(tokenizer, example, reserved - trim * bool(positive))
    prompt = tokenizer.trim_prompt(prompt, trim) if trim else prompt
    limit = tokenizer.max_seq_len - len(prompt.tokens)
    if any(len(negative.tokens) > limit for negative in negatives):
        cut = [
            TokenizedNegative(n.tokens[:limit], n.errors[:limit], n.negative, n.weights and n.weights[:limit])
            for n in negatives
        ]
        negatives = [negative for negative in cut if any(negative.errors)]
        notes.append(
            "negatives cut to fit max_seq_len"
            if len(negatives) == len(cut)
            else "negatives left out: too long for max_seq_len"
        )
    if prompt.truncated:
        notes.append("prompts shortened to fit max_seq_len")
    return Triplet(prompt, positive, negatives, tuple(notes))


def _encode_prompt(tokenizer: ChatTokenizer, example: Example, reserved_tokens: int) -> Prompt:
    if prompt := tokenizer.encode_prompt(example, reserved_tokens):
        return prompt
    raise UserError(f"Example {example.id} does not fit in max_seq_len={tokenizer.max_seq_len} tokens.")
