"""Replies with reasoning or tool calls as flat text, in which error spans are found and stored."""

import json
from collections.abc import Callable
from typing import Any

from negaposi_recipe.types import Example, Message, Negative

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def map_reply_parts(message: Message, function: Callable[[str], str]) -> Message:
    """Apply `function` to the non-empty parts in order: reasoning, content, and each call's name, keys and values."""

    def map_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {function(key): map_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [map_value(item) for item in value]
        text = value if isinstance(value, str) else json.dumps(value)
        return value if not text or (result := function(text)) == text else result

    extras = dict(message.extras or {})
    extras.update({key: map_value(extras[key]) for key in REASONING_KEYS if key in extras})
    content = map_value(message.content)
    if "tool_calls" in extras:
        extras["tool_calls"] = [
            call
            | {"function": call["function"] | {key: map_value(call["function"][key]) for key in ("name", "arguments")}}
            for call in extras["tool_calls"]
        ]
    return Message(message.role, content, extras or None)


def list_reply_parts(message: Message) -> list[str]:
    parts: list[str] = []
    map_reply_parts(message, lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
    return parts


def flatten_reply(message: Message) -> str:
    """Return the parts, one per line."""
    return "\n".join(list_reply_parts(message))


def is_structured(message: Message) -> bool:
    return bool(message.extras and message.extras.keys() & {*REASONING_KEYS, "tool_calls"})


def get_good_reply(example: Example) -> Negative:
    """Return the good reply in the form of a negative without errors."""
    return Negative(example.response, (), example.response_message)
