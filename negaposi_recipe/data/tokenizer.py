"""Tokenization of prompts and replies, shared by training and generation."""

import bisect
import copy
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from negaposi_recipe.data.chat_templates import (
    DIALOGUE_TEMPLATE,
    KNOWLEDGE_PRELUDE,
    VERBATIM_TEMPLATE,
    insert_knowledge,
    pin_date,
)
from negaposi_recipe.data.rendering import EncodedReply, TemplateRenderer, get_structure
from negaposi_recipe.data.replies import get_good_reply
from negaposi_recipe.data.text_encoder import TextEncoder, load_hf_tokenizer
from negaposi_recipe.types import Example, Message, Negative, Prompt
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_json, write_json, write_text

_MAX_TOKEN_CHARS = 32  # an upper bound on a prompt's average, which avoids tokenizing text that cannot fit
_MIN_TURN_CHARS = 16  # the last turn is never truncated below this
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|vocab|merges|spiece|tekken|special_tokens|added_tokens|chat_template|\w*processor_config).*"
)


class ChatTokenizer:
    """A Hugging Face tokenizer with a prompt format. User text is never encoded as a control token.

    Args:
        source: A model directory, or a loaded tokenizer.
        max_seq_len: The maximum token count of a prompt plus its reply.
        history_turns: The maximum number of turns in a prompt; None keeps all that fit.
        chat_template: Jinja source that replaces the model's template.
        data_version: With 1, a reply is its text between a fixed prefix and the end-of-turn token.
    """

    def __init__(
        self,
        source: Any,
        max_seq_len: int,
        history_turns: int | None = None,
        chat_template: str | None = None,
        data_version: int = 2,
    ) -> None:
        self.max_seq_len, self.history_turns, self.data_version = max_seq_len, history_turns, data_version
        self.directory = Path(source) if isinstance(source, str | Path) else None
        self.hf = load_hf_tokenizer(self.directory) if self.directory else source
        self._has_knowledge, self._generation_config = False, {}
        if self.directory and (path := self.directory / "generation_config.json").exists():
            self._generation_config = read_json(path)
        template = chat_template or (self.hf.get_chat_template() if self.hf.chat_template else DIALOGUE_TEMPLATE)
        self.encoder = TextEncoder(self.hf, template if data_version > 1 else "")
        start = self.hf("a")["input_ids"][:1]
        self._bos = start if start == [self.hf.bos_token_id] else []
        self._set_template(pin_date(template))

    def _set_template(self, template: str) -> None:
        self.chat_template, self.renderer = template, TemplateRenderer(self.hf, template, self.encoder)
        self.end_of_turn, declared = self.renderer.end_of_turn, self._generation_config.get("eos_token_id")
        stop_tokens = [
            *(declared if isinstance(declared, list) else [declared]),
            self.end_of_turn,
            self.hf.eos_token_id,
        ]
        self.stop_tokens = [token for token in dict.fromkeys(stop_tokens) if token is not None]
        self.end_texts = tuple(
            self.hf.convert_ids_to_tokens([t for t in (self.end_of_turn, self.hf.eos_token_id) if t is not None])
        )

    @property
    def has_own_template(self) -> bool:
        return self.chat_template not in (DIALOGUE_TEMPLATE, VERBATIM_TEMPLATE)

    @property
    def renders_replies(self) -> bool:
        return self.has_own_template and self.data_version > 1

    def with_format_of(self, examples: Sequence[Example], history_turns: int | None) -> Self:
        """Return a copy with the prompt format for training on `examples`."""
        tokenizer = copy.copy(self)
        tokenizer.history_turns, tokenizer._has_knowledge = (
            history_turns,
            any(example.knowledge for example in examples),
        )
        if not self.has_own_template and all(example.prompt is not None for example in examples):
            tokenizer._set_template(VERBATIM_TEMPLATE)
        return tokenizer

    def get_export_template(self) -> str:
        """Return the template with which `apply_chat_template` gives the prompts of training."""
        needs_prelude = self._has_knowledge and self.has_own_template and KNOWLEDGE_PRELUDE not in self.chat_template
        return KNOWLEDGE_PRELUDE * needs_prelude + self.chat_template

    def save_pretrained(self, directory: Path) -> None:
        """Copy the base model's tokenizer and generation settings, with the template and stop tokens of training."""
        assert self.directory
        for path in self.directory.iterdir():
            if path.is_file() and _TOKENIZER_FILES.fullmatch(path.name):
                shutil.copyfile(path, directory / path.name)
        if not self.hf.chat_template or self.get_export_template() != self.hf.get_chat_template():
            write_text(directory / "chat_template.jinja", self.get_export_template())
            (directory / "chat_template.json").unlink(missing_ok=True)
            if (path := directory / "tokenizer_config.json").exists() and "chat_template" in (
                settings := read_json(path)
            ):
                write_json(path, settings | {"chat_template": self.get_export_template()})
        settings = {key: value for key, value in self._generation_config.items() if key != "_from_model_config"}
        write_json(
            directory / "generation_config.json",
            {"pad_token_id": self.stop_tokens[0], **settings, "eos_token_id": self.stop_tokens},
        )

    def get_max_token(self) -> int:
        """Return the highest id that training can produce. Control tokens outside the template do not count."""
        unused = {n for text, n in self.encoder.control_tokens.items() if text not in self.chat_template}
        return max({*self.hf.get_vocab().values()} - unused | {self.end_of_turn, self.hf.eos_token_id, *self._bos})

    def _prepare_chat(self, example: Example, messages: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and the variables to render."""
        arguments = dict(example.template_arguments or {})
        if not self.has_own_template:
            return list(messages), arguments | {"knowledge": example.knowledge}
        return insert_knowledge(messages, example.knowledge) if example.knowledge else list(messages), arguments

    def _encode_chat(self, example: Example, messages: Sequence[Message]) -> Prompt:
        messages, arguments = self._prepare_chat(example, messages)
        rendered, messages = self.renderer.render_with_fallbacks(messages, arguments, True)
        return Prompt(
            self.encoder.unescape_text(rendered),
            self.encoder.encode_rendered(rendered)[0] or [self.hf.eos_token_id],
            messages,
        )

    def _encode_verbatim(self, text: str, knowledge: str) -> Prompt:
        text = f"Knowledge: {knowledge}\n{text}" if knowledge else text
        # The first reply token needs a predecessor.
        return Prompt(text, self._bos + self.encoder.encode_text(text) or [self.hf.eos_token_id], ())

    def encode_prompt(self, example: Example, reserved_tokens: int) -> Prompt | None:
        """Encode the prompt so that `reserved_tokens` more tokens fit, or return None if that is impossible.

        Truncation drops the oldest turns, then the start of the last turn. System messages and knowledge are kept.
        """
        max_tokens, history = self.max_seq_len - reserved_tokens, example.history
        turns = [i for i, message in enumerate(history) if not message.is_instruction]
        turns = turns[-self.history_turns :] if self.history_turns else turns
        last = example.prompt if example.prompt is not None else history[turns[-1]].content if turns else ""

        def encode_truncated(turn_count: int, character_count: int) -> Prompt:
            tail = last[len(last) - character_count :]
            if example.prompt is not None:
                return self._encode_verbatim(tail, example.knowledge)
            kept = {i: history[i] for i in turns[-turn_count:]}
            kept.update({i: history[i]._replace(content=tail) for i in turns[-1:]})
            return self._encode_chat(
                example, [kept.get(i, m) for i, m in enumerate(history) if i in kept or m.is_instruction]
            )

        def find_largest_fit(sizes: Sequence[int], encode: Callable[[int], Prompt]) -> Prompt | None:
            fitting = bisect.bisect_right(sizes, max_tokens, key=lambda size: len(encode(size).tokens))
            return encode(sizes[fitting - 1])._replace(truncated=True) if fitting else None

        budget, turn_count = max_tokens * _MAX_TOKEN_CHARS, 0
        for i in reversed(turns):
            if (budget := budget - len(history[i].content)) < 0:
                break
            turn_count += 1
        may_fit = turn_count == len(turns) and len(last) <= max_tokens * _MAX_TOKEN_CHARS
        if may_fit and len((untruncated := encode_truncated(turn_count, len(last))).tokens) <= max_tokens:
            return untruncated
        # A tool result must not be separated from its call.
        turn_counts = [count for count in range(1, turn_count + 1) if history[turns[-count]].role != "tool"]
        if prompt := find_largest_fit(turn_counts, lambda count: encode_truncated(count, len(last))):
            return prompt
        lengths = range(min(_MIN_TURN_CHARS, len(last)), min(len(last), max_tokens * _MAX_TOKEN_CHARS) + 1)
        min_count = next((count for count, i in enumerate(reversed(turns), 1) if history[i].role != "tool"), 1)
        return find_largest_fit(lengths, lambda length: encode_truncated(min_count, length))

    def trim_prompt(self, prompt: Prompt, token_count: int) -> Prompt:
        suffix = self.encoder.decode_tokens(prompt.tokens[-token_count:], keep_special=True)
        return prompt._replace(text=prompt.text.removesuffix(suffix), tokens=prompt.tokens[:-token_count])

    def fits_context(self, example: Example) -> bool:
        """Return whether the reply, the knowledge and the system messages fit in `max_seq_len`."""
        required = "  ".join(
            [
                example.response or max((n.text for n in example.rejected), key=len, default=""),
                example.knowledge,
                *(m.content for m in example.history if m.is_instruction),
            ]
        )
        is_plain = not (
            example.template_arguments or example.response_message or any(m.extras for m in example.history[-2:])
        )
        # A token covers at least one byte, so this bound decides most examples without tokenizing.
        if is_plain and len(required.replace("\n", "\n  ").encode()) + 128 + self.renderer.overhead <= self.max_seq_len:
            return True
        return self.encode_prompt(example, self.count_reserved_tokens(example)) is not None

    def count_reserved_tokens(self, example: Example) -> int:
        """Return the tokens that the prompt must leave: the good reply's, or up to half the context for bad replies."""
        if example.response or not example.rejected:
            return len(self.encode_reply(example, get_good_reply(example)).tokens)
        return min(
            max(len(self.encode_reply(example, reply._replace(spans=())).tokens) for reply in example.rejected),
            self.max_seq_len // 2,
        )

    def truncate_knowledge(self, example: Example) -> str:
        """Return the longest start of the knowledge that fits with the last turn and the replies."""
        if not example.knowledge:
            return ""
        reserved = max(self.count_reserved_tokens(example), self.count_reserved_tokens(example._replace(response="")))
        knowledge = example.knowledge[: self.max_seq_len * _MAX_TOKEN_CHARS]
        unlimited = copy.copy(self)
        unlimited.max_seq_len, unlimited.history_turns = (
            sys.maxsize,
            None if example.history[-1:] and example.history[-1].role == "tool" else 1,
        )
        while prompt := unlimited.encode_prompt(example._replace(knowledge=knowledge), 0):
            offsets, excess = (
                self.encoder.encode_continuation(knowledge)[1],
                len(prompt.tokens) + reserved - self.max_seq_len,
            )
            if excess <= 0 or len(offsets) <= self.max_seq_len // 4:  # beyond this, the last turn is truncated instead
                break
            knowledge = knowledge[
                : min(offsets[max(len(offsets) - excess, self.max_seq_len // 4)][0], len(knowledge) - 1)
            ].rstrip()
        return knowledge

    def format_string_prompt(self, prompt: Prompt) -> str:
        """Return the string prompt that encodes to the tokens of `prompt`."""
        return prompt.text.removeprefix(self.hf.bos_token) if self._bos and prompt.messages else prompt.text

    def get_reply_prefix(self, example: Example) -> str:
        """Return the text that the template puts between the prompt and a plain reply."""
        return self.renderer.reply_prefix if example.prompt is None else ""

    def encode_reply(self, example: Example, reply: Negative) -> EncodedReply:
        """Encode `reply` as it follows the prompt of `example`, with its spans in the coordinates of the offsets."""
        text, spans = reply.text, reply.spans or ()
        if example.prompt is None and self.renders_replies:
            return self.renderer.encode_reply(
                *self._prepare_chat(example, example.history), reply.message or Message("assistant", text), spans
            )
        prefix = self.get_reply_prefix(example) if text else ""
        tokens, offsets = self.encoder.encode_continuation(prefix + text)
        offsets = [(start - len(prefix), end - len(prefix)) for start, end in offsets]
        end_token = self.end_of_turn if example.prompt is None else self.hf.eos_token_id
        end_text = self.end_texts[0 if example.prompt is None else -1]
        return EncodedReply(
            [*tokens, end_token], [*offsets, (len(text), len(text) + len(end_text))], spans, text + end_text
        )

    def check_examples(self, examples: Iterable[Example], split: str) -> None:
        """Raise `UserError` for the first example that the template rejects or renders incompletely."""
        checked = set()
        for example in examples if self.data_version > 1 else ():
            is_plain = not (
                example.template_arguments
                or example.response_message
                or any(m.extras for m in example.history)
                or any(n.message for n in example.rejected)
            )
            if example.prompt is not None or (is_plain and not self.has_own_template):
                continue
            history, arguments = self._prepare_chat(example, example.history)
            for reply in get_good_reply(example), *example.rejected:
                if not reply.text and example.rejected:
                    continue
                message = reply.message or Message("assistant", reply.text)
                if (structure := get_structure(history, arguments, message)) not in checked:
                    checked.add(structure)
                    try:
                        self.renderer.check_complete(history, arguments, message)
                    except UserError as error:
                        raise UserError(
                            f"Example {example.id} (in {split}): {str(error).rstrip('.')}. "
                            "Change the record, or set chat_template."
                        ) from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self.encoder.decode_tokens(tokens).strip()

    def decode_pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return the text of each token, with a dot for an incomplete character and ∎ for the last token."""
        pieces, start = [], 0
        for end in range(1, len(tokens)):
            text = self.encoder.decode_tokens(tokens[start:end], keep_special=True)
            piece, start = ("·", start) if text.endswith("\ufffd") and end - start < 4 else (text or " ", end)
            pieces.append(piece)
        return [*pieces, "∎"]
