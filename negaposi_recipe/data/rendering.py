"""Renders conversations with a chat template, and finds the tokens of their last reply."""

import contextlib
import json
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError
from rapidfuzz.distance import Prefix

from negaposi_recipe.data.replies import REASONING_KEYS, is_structured, map_reply_parts
from negaposi_recipe.data.text_encoder import TextEncoder
from negaposi_recipe.types import Message, Span
from negaposi_recipe.utils.errors import UserError, get_first_line

_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_MARKER = "\ue000"  # a private-use character


class EncodedReply(NamedTuple):
    tokens: list[int]  # the end-of-turn token included
    offsets: list[Span]  # of each token, in the coordinates of `spans`
    spans: Sequence[Span]
    text: str  # of `tokens`, except for a fixed prefix; the offsets index it
    prompt_trim: int = 0  # trailing prompt tokens that the whole conversation does not have


class TemplateRenderer:
    """Renders `template` with the variables of the Hugging Face tokenizer `hf`."""

    def __init__(self, hf: Any, template: str, encoder: TextEncoder) -> None:
        self.hf, self.template, self.encoder = hf, template, encoder
        probe = [Message("user", "Q"), Message("assistant", _MARKER)]
        for has_content_parts in False, True:  # some multimodal templates take only lists of parts
            self._has_content_parts = has_content_parts
            with contextlib.suppress(UserError):
                if _MARKER in self.render(probe, {}, False):
                    break
        prompt = self.render(probe[:1], {})
        before, _, after = self.render(probe, {}, False).partition(_MARKER)
        self.reply_prefix = before[len(prompt) :] if before.startswith(prompt) else ""
        self.overhead = len((before + after + prompt).encode())  # an upper bound on the template's own tokens
        end = encoder.control_pattern.search(after)
        self.end_of_turn: int = encoder.control_tokens[end[0]] if end else hf.eos_token_id

    def render(
        self, messages: Sequence[Message], arguments: Mapping[str, Any], add_generation_prompt: bool = True
    ) -> str:
        """Return the template's output, in which control tokens in user text are escaped."""
        return self.render_with_fallbacks(messages, arguments, add_generation_prompt)[0]

    def render_with_fallbacks(
        self, messages: Sequence[Message], arguments: Mapping[str, Any], add_generation_prompt: bool
    ) -> tuple[str, list[Message]]:
        """Return the output, and the messages that the template accepted."""
        first_turn = next((i for i, message in enumerate(messages) if not message.is_instruction), len(messages))
        with_user = [*messages[:first_turn], Message("user", ""), *messages[first_turn:]]
        errors = []
        # Some templates need tool arguments as a JSON string; Llama 2's and Mistral's need a user message first.
        for variant, serialize in (messages or with_user, False), (messages, True), (with_user, False):
            try:
                return self.hf.apply_chat_template(
                    [self._convert_message(message, serialize) for message in variant],
                    chat_template=self.template,
                    add_generation_prompt=add_generation_prompt,
                    tokenize=False,
                    **self.encoder.escape_text(dict(arguments)),
                ), list(variant)
            except (TemplateError, TypeError, ValueError, AttributeError, IndexError) as error:
                errors.append(error)
        raise UserError(f"The chat template rejects the conversation: {get_first_line(errors[0])}")

    def _convert_message(self, message: Message, serialize_arguments: bool) -> dict[str, Any]:
        converted = self.encoder.escape_text(message.to_dict())
        if message.role == "developer" and "developer" not in self.template:
            converted["role"] = "system"
        if message.role == "assistant" and (block := _THINK_BLOCK.match(message.content)):  # these tags are markup
            reasoning, content = self.encoder.escape_text([block[1], message.content[block.end() :]])
            converted["content"] = f"<think>{reasoning}</think>{content}"
        if self._has_content_parts:
            converted["content"] = [{"type": "text", "text": converted["content"]}]
        for call in converted.get("tool_calls", ()) if serialize_arguments else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return converted

    def encode_reply(
        self, history: Sequence[Message], arguments: Mapping[str, Any], reply: Message, spans: Sequence[Span]
    ) -> EncodedReply:
        """Return the tokens that follow the prompt in the whole conversation. `spans` index `flatten_reply(reply)`."""
        context, prompt, whole = self._render_exchange(history, arguments, reply)
        # Tokenization restarts after a control token, so the text before the last shared one can be skipped.
        shared_length = Prefix.similarity(prompt, whole)
        start = max(
            (match.start() for match in self.encoder.control_pattern.finditer(whole, 0, shared_length)), default=0
        )
        prompt_tokens, _ = self.encoder.encode_rendered(prompt[start:])
        tokens, offsets = self.encoder.encode_rendered(whole[start:], with_offsets=True)
        shared, text = Prefix.similarity(prompt_tokens, tokens), self.encoder.unescape_text(whole[start:])
        end = len(tokens)
        if self.end_of_turn in tokens[shared:]:
            end -= tokens[::-1].index(self.end_of_turn)
        else:  # a tool call may have its own terminator; otherwise end-of-text closes the reply
            while end > shared and not text[slice(*offsets[end - 1])].strip():
                end -= 1
            if not (is_structured(reply) and tokens[end - 1] in self.encoder.special_tokens):
                text = (before := text[: offsets[end - 1][1]]) + self.hf.convert_ids_to_tokens(self.end_of_turn)
                tokens[end:], offsets[end:], end = [self.end_of_turn], [(len(before), len(text))], end + 1

        def map_offset(offset: int) -> int:
            marked = self.render([*context, _insert_marker(reply, offset)], arguments, False)
            return len(self.encoder.unescape_text(whole[start : Prefix.similarity(marked, whole)]))

        located = [(map_offset(a), map_offset(b) if b > a else map_offset(a)) for a, b in spans]
        # A marker turns a number into a string, so both its ends locate to its start.
        located = [
            (a, b if b > a else a + old_b - old_a) for (a, b), (old_a, old_b) in zip(located, spans, strict=True)
        ]
        origin = offsets[shared - 1][1] if shared else 0
        shifted, located = ([(a - origin, b - origin) for a, b in items] for items in (offsets[shared:end], located))
        return EncodedReply(
            tokens[shared:end], shifted, located, text[origin : offsets[end - 1][1]], len(prompt_tokens) - shared
        )

    def _render_exchange(
        self, history: Sequence[Message], arguments: Mapping[str, Any], reply: Message
    ) -> tuple[list[Message], str, str]:
        """Return the messages that affect the rendering of `reply`, their prompt, and the whole conversation."""
        last_user = max((i for i, message in enumerate(history) if message.role == "user"), default=0)
        turns = list(history[last_user:]) or [Message("user", "")]
        # Mistral's templates put the system message in the last turn, and so omit it once a reply follows.
        for context in [*(m for m in history[:last_user] if m.is_instruction), *turns], turns:
            prompt, whole = self.render(context, arguments), self.render([*context, reply], arguments, False)
            if whole.startswith(prompt) or Prefix.similarity(prompt, whole) >= Prefix.similarity(
                prompt, self.render(context, arguments, False)
            ):
                return context, prompt, whole
        raise UserError("The chat template renders the history differently once a reply follows it")

    def check_complete(self, history: Sequence[Message], arguments: Mapping[str, Any], reply: Message) -> None:
        """Raise `UserError` if the template drops any part of the prompt or the reply.

        Reasoning in earlier turns is exempt: templates drop it by design, and each of those turns is its own example.
        """
        labels: dict[str, str] = {}

        def make_marker(label: str) -> str:
            labels[marker := f"zq{len(labels)}qz"] = label
            return marker

        def mark_message(message: Message, is_reply: bool) -> Message:
            extras, block = dict(message.extras or {}), _THINK_BLOCK.match(message.content)
            content = (
                make_marker(f"the content of {message.role} messages")
                if message.content[block.end() if block else 0 :].strip()
                else ""
            )
            if is_reply and block and block[1].strip():
                content = f"<think>\n{make_marker('a <think> block')}\n</think>\n\n{content}"
            extras.update({key: make_marker(key) for key in REASONING_KEYS if is_reply and extras.get(key)})
            if calls := extras.get("tool_calls"):
                functions = (
                    {
                        "name": make_marker("tool_calls"),
                        "arguments": {key: make_marker("tool_calls") for key in call["function"]["arguments"]},
                    }
                    for call in calls
                )
                extras["tool_calls"] = [
                    call | {"function": function} for call, function in zip(calls, functions, strict=True)
                ]
            return Message(message.role, content, extras or None)

        marked, marked_arguments = [mark_message(message, False) for message in history], dict(arguments)
        if tools := arguments.get("tools"):
            marked_arguments["tools"] = [
                tool | {"function": tool["function"] | {"name": make_marker("tools")}} for tool in tools
            ]
        prompt = self.render(marked, marked_arguments)
        rendered = prompt + self._render_exchange(marked, marked_arguments, mark_message(reply, True))[2]
        for marker, label in labels.items():
            if marker not in rendered:
                raise UserError(f"The chat template does not render {label}")


def get_structure(history: Sequence[Message], arguments: Mapping[str, Any], reply: Message) -> Hashable:
    """Return a key that is equal for conversations that a template treats alike."""
    messages = tuple(
        (
            m.role,
            bool(m.content),
            m.content.lstrip().startswith("<think>"),
            *(m.extras or ()),
            len((m.extras or {}).get("tool_calls", ())),
        )
        for m in (*history, reply)
    )
    return messages, repr({key: key == "tools" or value for key, value in arguments.items()})


def _insert_marker(reply: Message, offset: int) -> Message:
    """Insert a character that no text has at `offset` of `flatten_reply(reply)`."""
    remaining = offset

    def insert_markers(part: str) -> str:
        nonlocal remaining
        index, remaining = remaining, remaining - len(part) - 1
        return part[:index] + _MARKER + part[index:] if 0 <= index <= len(part) else part

    return map_reply_parts(reply, insert_markers) if reply.content or reply.extras else reply._replace(content=_MARKER)
