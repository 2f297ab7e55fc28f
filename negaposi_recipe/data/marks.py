"""Inline error marks: `It is by [[Bo Marsh]].`"""

import re

from negaposi_recipe.data.readers.record import Record
from negaposi_recipe.data.replies import map_reply_parts
from negaposi_recipe.types import Message, Span
from negaposi_recipe.utils.errors import UserError

_MARK = re.compile(r"\[\[((?:(?!\[\[).)*?)\]\](?!\])", re.DOTALL)
_CODE = re.compile(
    r"```.*?```|`[^`\n]*`"
    r"|\[\[ [^\n]*? \]\]"  # a shell test
    r"""|\[\[["'][^\n]*?["']\]\]"""  # a list of strings
    r"|\[\[[^\[\]]*\](?:\s*,\s*\[[^\[\]]*\])+\s*\]",  # a nested list
    re.DOTALL,
)
# Placeholders, wiki links, subscripts and one-row matrices.
_AMBIGUOUS = re.compile(r"\[\[([A-Z][A-Z_]{3,}|[^\[\]]*[|\[][^\]]*|-?[\d.]+(, -?[\d.]+)+)\]\]|[A-Za-z_]\[\[\d+\]\]")


def find_marks(record: Record, field: str, text: str, setting: bool | str) -> bool:
    """Return whether `text` has marks under `dataset.marks`. Raise `UserError` if that is ambiguous."""
    if setting is False or "[[" not in text:
        return False
    is_code = setting == "auto" and "[[" not in _CODE.sub("", text)
    if is_code:
        return False
    if "[[" in _MARK.sub("", text):
        raise make_marks_error(record, field, "[[ is not closed by ]]")
    if setting == "auto" and (_AMBIGUOUS.search(text) or any("[[" in code for code in _CODE.findall(text))):
        raise make_marks_error(record, field, "[[ ]] could be marks, or code or a placeholder")
    return True


def make_marks_error(record: Record, field: str, problem: str) -> UserError:
    return record.make_error(
        field, f"{problem}. Correct it, or set dataset.marks to true (brackets mark errors) or false (they are text)"
    )


def remove_marks(reply: Message) -> tuple[Message, list[Span]]:
    """Return the reply without brackets, and the spans that they enclosed in its flat text."""
    spans: list[Span] = []
    offset = 0

    def remove_from_part(part: str) -> str:
        nonlocal offset
        matches = enumerate(_MARK.finditer(part))
        spans.extend(
            (offset + match.start() - 4 * index, offset + match.end() - 4 * (index + 1)) for index, match in matches
        )
        part = _MARK.sub(r"\1", part)
        offset += len(part) + 1 if part else 0
        return part

    return map_reply_parts(reply, remove_from_part), spans
