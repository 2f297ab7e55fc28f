"""Fits a corpus to a tokenizer before training, so that no example can stop the run later."""

import dataclasses

from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.types import Corpus, Example, Negative, Note
from negaposi_recipe.utils.errors import UserError


def prepare_corpus(
    corpus: Corpus, tokenizer: ChatTokenizer, truncate_knowledge: bool = False, prompt_format: str = "auto"
) -> Corpus:
    """Return `corpus` without what cannot be trained on. Raise `UserError` for what would be trained on wrongly."""
    splits: dict[str, list[Example]] = {}
    notes = list(corpus.notes)
    for name, examples in corpus.splits.items():
        kept = splits[name] = []
        for example in examples:
            reasons = []
            if tokenizer.data_version > 1:
                if example.prompt and prompt_format == "auto":
                    _check_not_templated(example, name, tokenizer)
                if (stripped := _strip_end_tokens(example, tokenizer)) is not example:
                    example, reasons = stripped, ["changed: replies whose end token was written out as text"]
            if truncate_knowledge and (knowledge := tokenizer.truncate_knowledge(example)) != example.knowledge:
                example = example._replace(knowledge=knowledge)
                reasons.append("changed: examples whose knowledge was cut to fit max_seq_len")
            if name.startswith("test") or _fits_context(example, name, tokenizer):
                kept.append(example)
            else:
                reasons = ["skipped: examples whose reply, knowledge and system message alone exceed max_seq_len"]
            notes += (Note(f"{name}, id {example.id}", reason) for reason in reasons)
        tokenizer.check_examples(kept, name)
    return dataclasses.replace(corpus, splits=splits, notes=notes)


def _fits_context(example: Example, split: str, tokenizer: ChatTokenizer) -> bool:
    try:
        return tokenizer.fits_context(example)
    except UserError:
        tokenizer.check_examples([example], split)  # names the example
        raise


def _check_not_templated(example: Example, split: str, tokenizer: ChatTokenizer) -> None:
    for token in tokenizer.encoder.control_pattern.findall(example.prompt or ""):
        if tokenizer.has_own_template and token in tokenizer.chat_template:
            raise UserError(
                f"Example {example.id} (in {split}): the prompt contains the chat template's {token}, which would be "
                "trained as plain text. Give the rows as messages, or set dataset.prompt_format=raw if it is text."
            )


def _strip_end_tokens(example: Example, tokenizer: ChatTokenizer) -> Example:
    """Remove an end token that a reply spells out. The tokenizer appends the real one."""
    endings = tokenizer.end_texts
    if not example.response.rstrip().endswith(endings) and not (
        example.rejected and any(reply.text.rstrip().endswith(endings) for reply in example.rejected)
    ):
        return example

    def strip_text(text: str) -> str:
        return next((text.rstrip().removesuffix(end) for end in endings if text.rstrip().endswith(end)), text) or text

    def strip_negative(reply: Negative) -> Negative:
        text = strip_text(reply.text)
        spans = reply.spans and tuple((min(start, len(text)), min(end, len(text))) for start, end in reply.spans)
        return reply._replace(text=text, spans=spans)

    return example._replace(
        response=strip_text(example.response), rejected=tuple(map(strip_negative, example.rejected))
    )
