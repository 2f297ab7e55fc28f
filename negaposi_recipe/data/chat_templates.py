"""Jinja sources: the default templates, and preludes that make a model's own template reproduce training prompts."""

from collections.abc import Sequence
from datetime import datetime

from negaposi_recipe.types import Message

# The default for models without a template. Continuation lines are indented, so text cannot imitate a turn.
DIALOGUE_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim | replace('\\n', '\\n  ') }}"
    "{{ eos_token if loop.last and message.role == 'assistant' and not add_generation_prompt else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{% if knowledge %}Knowledge: {{ knowledge | replace('\\n', '\\n  ') }}{{ '\\n' }}{% endif %}Assistant:"
    "{% endif %}"
)
# The default for those models when trained on string prompts.
VERBATIM_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if knowledge %}Knowledge: {{ knowledge }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{% endfor %}"
)
# The Jinja form of `insert_knowledge`.
KNOWLEDGE_PRELUDE = (
    "{% if knowledge %}"
    "{% set knowledge_index = messages | length"
    " - (0 if add_generation_prompt or messages[-1].role != 'assistant' else 1) %}"
    "{% set extends_turn = knowledge_index and messages[knowledge_index - 1].role == 'user' %}"
    "{% set messages = messages[: knowledge_index - (1 if extends_turn else 0)] + [{'role': 'user', 'content': "
    "(messages[knowledge_index - 1].content + '\\n\\n' if extends_turn else '') + 'Knowledge: ' + knowledge}]"
    " + messages[knowledge_index:] %}"
    "{% endif -%}"
)
FIXED_DATE = datetime(2024, 7, 26)  # Llama 3.1's default
_DATE_PRELUDE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{FIXED_DATE:%{code}}')" for code in "aAbBdHIjmMpSyY")
    + " | replace('%-d', '26') }}{% endmacro -%}"
)


def pin_date(template: str) -> str:
    """Make a template that prints today's date print `FIXED_DATE`, so that its prompts are reproducible."""
    return _DATE_PRELUDE + template if "strftime_now" in template and _DATE_PRELUDE not in template else template


def insert_knowledge(messages: Sequence[Message], knowledge: str) -> list[Message]:
    """Append `knowledge` to a final user message, or else as a new one."""
    if messages and messages[-1].role == "user":
        return [*messages[:-1], Message("user", f"{messages[-1].content}\n\nKnowledge: {knowledge}")]
    return [*messages, Message("user", f"Knowledge: {knowledge}")]
