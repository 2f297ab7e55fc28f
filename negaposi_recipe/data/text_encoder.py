"""Encodes text in which only the chat template's own control tokens are tokens, and user text is always text."""

import bisect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
lazy from transformers import AutoTokenizer

from negaposi_recipe.models.hub import VOCABULARY_FILES
from negaposi_recipe.types import Span
from negaposi_recipe.utils.errors import UserError, get_first_line

# Unicode noncharacters, reserved for internal use.
_ALIAS_PREFIX, _ESCAPE = "\ufdd0", "\ufdd1"


def load_hf_tokenizer(directory: Path) -> Any:
    if not any((directory / name).exists() for name in VOCABULARY_FILES):
        raise UserError(f"{directory} contains neither tokenizer.json nor tokenizer.model.")
    try:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer in {directory}: {get_first_line(error)}") from None


def _remove_prefix_space(node: Any) -> Any:
    """Disable the leading space in a tokenizer's JSON spec, because a reply continues its prompt."""
    if isinstance(node, list):
        return [_remove_prefix_space(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: changes.get(key, _remove_prefix_space(value)) for key, value in node.items()}


class TextEncoder:
    """Wraps a Hugging Face tokenizer. Its control tokens are its special tokens and the added tokens in `template`."""

    def __init__(self, hf: Any, template: str) -> None:
        spec = json.loads(hf.backend_tokenizer.to_str())
        spec.update(truncation=None, padding=None, post_processor=None)
        self.special_tokens = {token["id"] for token in spec["added_tokens"] if token["special"]}
        for token in spec["added_tokens"]:
            token["special"] |= bool(re.fullmatch(r"[<\[].*[>\]]", token["content"])) and token["content"] in template
        self._text_encoder = Tokenizer.from_str(json.dumps(spec))
        spec.update({part: _remove_prefix_space(spec[part]) for part in ("normalizer", "pre_tokenizer")})
        self._continuation_encoder = Tokenizer.from_str(json.dumps(spec))
        # Both encoders treat control tokens as text. Those that the template emits are encoded through aliases.
        self._text_encoder.encode_special_tokens = self._continuation_encoder.encode_special_tokens = True
        controls = {n: t for n, t in self._text_encoder.get_added_tokens_decoder().items() if t.special}
        self._text_encoder.add_tokens(
            [
                AddedToken(_ALIAS_PREFIX + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in controls.values()
            ]
        )
        self._aliases = {self._text_encoder.token_to_id(_ALIAS_PREFIX + t.content): n for n, t in controls.items()}
        self.control_tokens = {token.content: n for n, token in controls.items()}
        self.control_pattern = re.compile(
            "|".join(map(re.escape, sorted(self.control_tokens, key=len, reverse=True))) or r"(?!)"
        )

    def escape_text(self, value: Any) -> Any:
        """Break up control tokens in all strings of a JSON value, before a template renders it."""
        if isinstance(value, str):
            return self.control_pattern.sub(
                lambda match: match[0][0] + _ESCAPE + match[0][1:], value.replace(_ALIAS_PREFIX, "\ufffd")
            )
        if isinstance(value, dict):
            return {self.escape_text(key): self.escape_text(item) for key, item in value.items()}
        return [self.escape_text(item) for item in value] if isinstance(value, list) else value

    def unescape_text(self, rendered: str) -> str:
        return rendered.replace(_ESCAPE, "").replace("\\ufdd1", "")  # the second is from tojson(ensure_ascii=true)

    def encode_rendered(self, rendered: str, with_offsets: bool = False) -> tuple[list[int], list[Span]]:
        """Encode a template's output. The offsets, if requested, index `unescape_text(rendered)`."""
        aliased = self.unescape_text(self.control_pattern.sub(lambda match: _ALIAS_PREFIX + match[0], rendered))
        encoding, offsets = self._text_encoder.encode(aliased), []
        if with_offsets:
            prefixes = [match.start() for match in re.finditer(_ALIAS_PREFIX, aliased)]
            offsets = [
                (a - bisect.bisect_left(prefixes, a), b - bisect.bisect_left(prefixes, b)) for a, b in encoding.offsets
            ]
        return [self._aliases.get(token, token) for token in encoding.ids], offsets

    def encode_text(self, text: str) -> list[int]:
        return self._text_encoder.encode(text.replace(_ALIAS_PREFIX, "\ufffd")).ids

    def encode_continuation(self, text: str) -> tuple[list[int], list[Span]]:
        """Encode `text` without the space that some tokenizers add at the start. Return tokens and offsets."""
        encoding = self._continuation_encoder.encode(text)
        return encoding.ids, encoding.offsets

    def decode_tokens(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        kept = [token for token in tokens if keep_special or token not in self.special_tokens]
        return self._continuation_encoder.decode(kept, skip_special_tokens=False)
