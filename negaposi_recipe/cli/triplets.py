"""`negaposi triplets`."""

import sys
import textwrap
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset, describe_corpus
from negaposi_recipe.data.replies import get_good_reply
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.types import Example, Message, Negative, Note, Span, Triplet
from negaposi_recipe.utils.filesystem import require_new_path, write_jsonl
from negaposi_recipe.utils.logging import escape_control_characters, print_result, track_progress


def run_triplets(arguments: Namespace) -> None:
    output, epoch = arguments.output and require_new_path(arguments.output), arguments.epoch - 1
    config = load_config(arguments.config, arguments.overrides)
    dataset = build_dataset(config, model_folder(config.base_model, weights=False))
    dataset = dataset.get_validation_dataset() if arguments.split == "valid" else dataset
    for index in range(min(arguments.show, len(dataset))):
        _print_triplet(dataset.examples[index], dataset.get_triplet(index, epoch), dataset.tokenizer)

    ids_by_note: dict[str, list[str]] = defaultdict(list)

    def iterate_records() -> Iterator[dict[str, Any]]:
        for index, example in enumerate(track_progress(dataset.examples, "Counting", unit="triplet")):
            triplet = dataset.get_triplet(index, epoch)
            for note in dict.fromkeys(triplet.notes):
                ids_by_note[note].append(example.id)
            yield from _build_records(example, triplet, dataset.tokenizer) if output else ()

    write_jsonl(output, iterate_records()) if output else deque(iterate_records(), maxlen=0)
    if arguments.notes:
        notes = (Note(f"{arguments.split}, id {name}", note) for note, ids in ids_by_note.items() for name in ids)
        for location, reason in chain(dataset.corpus.notes, notes):
            print_result(f"{location}: {reason}")
    print_result(describe_corpus(dataset.corpus))
    for note, ids in ids_by_note.items():
        print_result(
            f"In {arguments.split}, {len(ids):,} ({len(ids) / len(dataset):.1%}): {note} (first: id {ids[0]})."
        )
    if (ids_by_note or dataset.corpus.notes) and not arguments.notes:
        print_result("--notes lists them all.")
    if output:
        print_result(f"Wrote {output}.")


def _print_triplet(example: Example, triplet: Triplet, tokenizer: ChatTokenizer) -> None:
    """Print the prompt up to ▸, and the replies that continue it."""
    prefix = "" if tokenizer.renders_replies else tokenizer.get_reply_prefix(example)
    print_result(f"--- {example.id}\n{textwrap.indent(f'{triplet.prompt.text}{prefix}▸', '    ')}")
    replies = [("+", get_good_reply(example), triplet.positive)] if triplet.positive else []
    for sign, reply, tokens in replies + [("-", item.negative, item.tokens) for item in triplet.negatives]:
        encoded = tokenizer.encode_reply(example, reply)
        extra_count = next(
            n for n in range(len(tokens)) if tokens[n:] == encoded.tokens[: len(tokens) - n] or n == len(tokens) - 1
        )
        text = encoded.text[: encoded.offsets[len(tokens) - extra_count - 1][1]]
        lead = escape_control_characters(tokenizer.encoder.decode_tokens(tokens[:extra_count], keep_special=True))
        print(f"  {sign} {lead}{_format_marks(text, encoded.spans)}".replace("\n", "\n    "))
    print_result()


def _format_marks(text: str, spans: Sequence[Span]) -> str:
    """Wrap each error span in `[[ ]]`. Empty brackets mark a deletion."""
    opening, closing = ("\x1b[31m[[", "]]\x1b[0m") if sys.stdout.isatty() else ("[[", "]]")
    result, offset = "", 0
    for start, end in sorted(span for span in spans if span[0] < len(text)):
        if end > offset or start >= offset:
            before, marked = map(
                escape_control_characters, (text[offset : max(start, 0)], text[max(start, offset) : end])
            )
            result, offset = result + before + opening + marked + closing, max(offset, end)
    return result + escape_control_characters(text[offset:])


def _build_records(example: Example, triplet: Triplet, tokenizer: ChatTokenizer) -> Iterator[dict[str, Any]]:
    """Yield one TRL record per negative. Without negatives, `rejected` equals `chosen`, which is read as none."""
    # TRL applies a model's own template. It does not know the default template, so those prompts are rendered.
    as_messages = tokenizer.has_own_template and example.prompt is None
    prefix, good = "" if as_messages else tokenizer.get_reply_prefix(example), get_good_reply(example)

    def format_reply(reply: Negative) -> Any:
        return (
            [(reply.message or Message("assistant", reply.text)).to_dict()]
            if as_messages
            else reply.text and prefix + reply.text
        )

    arguments = dict(example.template_arguments or {})
    shared = {
        "id": example.id,
        "dialogue_id": example.dialogue_id,
        "prompt": [message.to_dict() for message in triplet.prompt.messages]
        if as_messages
        else tokenizer.format_string_prompt(triplet.prompt),
        **({"tools": arguments.pop("tools")} if "tools" in arguments else {}),
        **({"chat_template_kwargs": arguments} if arguments else {}),
        **({"chosen": format_reply(good)} if triplet.positive else {}),
    }
    for negative in [item.negative for item in triplet.negatives] or [good] * bool(triplet.positive):
        shift, spans = len(prefix) if negative.text else 0, negative.spans or ()
        exported: list[Any] = [[start + shift, end + shift] for start, end in spans]
        if negative.weights or negative.message:
            part = {"field": "message"} if negative.message else {}
            weights = negative.weights or [1.0] * len(spans)
            exported = [
                {"start": a, "end": b, "weight": w, **part} for (a, b), w in zip(exported, weights, strict=True)
            ]
        yield {**shared, "rejected": format_reply(negative), "error_spans": exported}
