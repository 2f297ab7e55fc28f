"""Parses the context of a record with explicit reply fields."""

from negaposi_recipe.data.fields import Turns, check_turn_count, read_messages, read_text_or_messages
from negaposi_recipe.data.readers.record import Record
from negaposi_recipe.types import Message, build_history

TextOrTurns = str | Turns


def read_context(record: Record) -> TextOrTurns | None:
    """Return `prompt`, `history` or `messages`, or None if the record has none of them."""
    values = record.fields
    if "prompt" in values:
        if "history" in values:
            raise record.make_error("history", "give either history or prompt, not both")
        prompt = read_text_or_messages(record, "prompt")
        return (
            read_messages(record, "prompt", prompt) if isinstance(prompt, list) else record.read_text("prompt", prompt)
        )
    if "history" in record.columns and ("history" in values or "messages" not in values):
        history = record.read_structured("history")
        if history is None and "knowledge" not in values:
            raise record.make_error("history", "empty. If there really is none, write []")
        turns = history if isinstance(history, list) else [] if history is None else [history]
        if any(isinstance(turn, dict) for turn in turns):
            return read_messages(record, "history", turns)
        check_turn_count(record, "history", turns)
        return build_history([record.read_text("history", turn).strip() for turn in turns])
    if "messages" in values:  # some datasets append a copy of the good reply
        messages = read_messages(record, "messages", record.read_structured("messages"))
        return messages[:-1] if messages[-1].role == "assistant" else messages
    return None


def join_context(context: TextOrTurns | None, earlier: Turns) -> Turns | None:
    """Concatenate the prompt and the messages before the reply, unless those repeat the prompt."""
    if not isinstance(context, tuple):
        return earlier or (None if context is None else (Message("user", context.strip()),))
    context_turns, earlier_turns = ([turn for turn in turns if not turn.is_instruction] for turns in (context, earlier))
    if earlier_turns[: len(context_turns)] != context_turns:
        return context + earlier
    return (*(turn for turn in context if turn.is_instruction and turn not in earlier), *earlier)
