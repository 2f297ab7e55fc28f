"""Parsers for structured record fields: messages, tools and knowledge."""

import json
import re
from typing import Any

from negaposi_recipe.data.readers.record import NumberText, Record, normalize_column_name
from negaposi_recipe.data.replies import REASONING_KEYS
from negaposi_recipe.types import Message, Triple, normalize_triple, verbalize_triples

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_RESERVED_ARGUMENTS = re.compile(
    r"conversation|messages|chat_template|add_generation_prompt|continue_final_message|tokenize|return_.*|knowledge"
)
MAX_TURNS = 2000
Turns = tuple[Message, ...]


def check_turn_count(record: Record, field: str, turns: list[Any]) -> None:
    if len(turns) > MAX_TURNS:
        raise record.make_error(field, f"more than {MAX_TURNS:,} turns; split the dialogue")


def read_messages(record: Record, field: str, value: Any, strip: bool = True) -> Turns:
    """Parse a list of messages in OpenAI's or ShareGPT's format."""
    if not isinstance(value, list) or not value:
        raise record.make_error(field, 'expected a list of {"role": ..., "content": ...}')
    check_turn_count(record, field, value)
    return tuple(_read_message(record, f"{field}[{index}]", item, strip) for index, item in enumerate(value))


def _read_message(record: Record, path: str, value: Any, strip: bool) -> Message:
    values = (
        {str(key).strip().lower(): item for key, item in value.items() if item is not None}
        if isinstance(value, dict)
        else {}
    )
    role, content = (
        str(values.get("role", values.get("from", ""))).strip().lower(),
        values.get("content", values.get("value")),
    )
    extras = {key: record.read_text(path, values[key]) for key in (*REASONING_KEYS, "tool_call_id") if values.get(key)}
    if calls := values.get("tool_calls") or (values.get("function_call") and [values["function_call"]]):
        extras["tool_calls"] = [_read_tool_call(record, path, call) for call in _parse_json(record, path, calls, list)]  # type: ignore[assignment]
    if not role or (content is None and not extras):
        raise record.make_error(path, "a message needs a role and a content")
    if (role := _SHAREGPT_ROLES.get(role, role)) not in ROLES:
        raise record.make_error(path, f"the role {role!r} is not one of {', '.join(ROLES)}")
    if role == "tool":
        extras.update({"name": record.read_text(path, values["name"])} if values.get("name") else {})
        if isinstance(content, dict) or (isinstance(content, list) and not _is_text_parts(content)):
            content = json.dumps(_restore_numbers(content), ensure_ascii=False)
    if _is_text_parts(content):
        content = "".join(record.read_text(path, part.get("text", part.get("content"))) for part in content)  # type: ignore[union-attr]
    text = record.read_text(path, "" if content is None else content)
    return Message(role, text.strip() if strip else text, extras or None)


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _read_tool_call(record: Record, path: str, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise record.make_error(path, 'a tool call is {"function": {"name": ..., "arguments": {...}}}')
    arguments = _parse_json(record, path, function.get("arguments") or {}, dict)
    return {
        **({"id": call["id"]} if call.get("id") else {}),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _parse_json(record: Record, path: str, value: Any, expected_type: type) -> Any:
    """Return a list or an object that may be given as JSON text."""
    value = record.parse_literal(path, value) if isinstance(value, str) else _restore_numbers(value)
    if not isinstance(value, expected_type):
        raise record.make_error(
            path, f"expected {'a list' if expected_type is list else 'an object'}, found {repr(value)[:60]}"
        )
    return value


def _restore_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restore_numbers(item) for key, item in value.items()}
    return (
        [*map(_restore_numbers, value)]
        if isinstance(value, list)
        else float(value)
        if isinstance(value, NumberText)
        else value
    )


def read_template_arguments(record: Record) -> dict[str, Any] | None:
    """Return `chat_template_kwargs`, with `tools` in OpenAI's nested form."""
    arguments = dict(_parse_json(record, "chat_template_kwargs", record.fields.get("chat_template_kwargs") or {}, dict))
    for name in filter(_RESERVED_ARGUMENTS.fullmatch, arguments):
        raise record.make_error("chat_template_kwargs", f"{name} is set by the recipe")
    if tools := _parse_json(record, "tools", record.fields.get("tools") or arguments.pop("tools", None) or [], list):
        arguments["tools"] = [
            tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
            for tool in tools
        ]
        if not all(isinstance(tool["function"], dict) and "name" in tool["function"] for tool in arguments["tools"]):
            raise record.make_error("tools", "each tool must be a JSON schema with a name")
    return arguments or None


def read_knowledge(record: Record) -> tuple[str, tuple[Triple, ...]]:
    """Return the knowledge as text, and the triples in it."""
    value = record.read_structured("knowledge")
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]

    def read_part(part: Any) -> str:
        return record.read_text("knowledge", part).strip()

    lists = [[*map(read_part, item)] for item in items if isinstance(item, list | tuple)]
    has_triples = all(len(parts) == 3 and not _is_sentence(parts[1]) for parts in lists)
    facts, triples, separator = [], [], "; "
    for item in items:
        if isinstance(item, dict):
            keys = {normalize_column_name(key): part for key, part in item.items() if part is not None}
            if (text := keys.get("text", keys.get("content"))) is None:
                raise record.make_error(
                    "knowledge", f'a document is {{"title": ..., "text": ...}}, found {repr(item)[:60]}'
                )
            facts.append(": ".join(filter(None, map(read_part, [keys.get("title", ""), text]))))
            separator = "\n"
        elif not isinstance(item, list | tuple):
            facts.append(read_part(item))
        elif has_triples:
            triples.append(normalize_triple(*map(read_part, item)))
            facts.append(verbalize_triples(triples[-1:]))
        elif any(_is_sentence(part) for parts in lists for part in parts[1:]):
            facts.append(": ".join(filter(None, [*map(read_part, item[:1]), " ".join(map(read_part, item[1:]))])))
            separator = "\n"
        else:
            raise record.make_error("knowledge", f"a triple is [head, relation, tail], found {repr(item)[:60]}")
    return separator.join(filter(None, facts)), tuple(triples)


def _is_sentence(text: str) -> bool:
    return len(text) > 100 or (text.endswith((".", "!", "?", "。")) and (" " in text or not text.isascii()))


def read_text_or_messages(record: Record, field: str) -> Any:
    """Return a field's value. In a table cell, only a list of messages is parsed; other JSON stays text."""
    value = record.fields.get(field)
    is_messages = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", value)
    return record.read_structured(field) if is_messages else [value] if isinstance(value, dict) else value
