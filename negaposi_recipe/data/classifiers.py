"""Checkers that are transformers models: an NLI model, or a token classifier such as a hallucination detector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
lazy from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from negaposi_recipe.models.backends import read_model_config
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.nlp.segmentation import split_sentences
from negaposi_recipe.types import Example, Span
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import track_progress

NLI_MODEL = "cross-encoder/nli-deberta-v3-small"
_BATCH_SIZE, _MAX_LENGTH, _WINDOW_OVERLAP = 16, 512, 64


class ModelChecker:
    """Checks replies against their knowledge or, without any, their context. Long sources are read in windows.

    An NLI model marks each sentence that no window entails. A token classifier marks each token that it gives a label
    other than its first, in every window.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        directory = model_folder(name)
        config = read_model_config(directory)
        labels = {label.lower(): index for index, label in config.id2label.items()}
        self.entailment_index = labels.get("entailment")
        if self.entailment_index is None and not any(
            a.endswith("ForTokenClassification") for a in config.architectures or ()
        ):
            raise UserError(
                f"The checker {name} must be a token classifier, or an NLI model with the label entailment."
            )
        model_class = (
            AutoModelForTokenClassification if self.entailment_index is None else AutoModelForSequenceClassification
        )
        self.model = model_class.from_pretrained(directory, dtype=torch.float32).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.max_length = min(_MAX_LENGTH, getattr(config, "max_position_embeddings", _MAX_LENGTH))

    def __call__(self, examples: Sequence[Example], replies: Sequence[str]) -> list[list[Span]]:
        claims = [(index, span) for index, reply in enumerate(replies) for span in self._split_claims(reply)]
        inputs = [
            (
                number,
                self.tokenizer(
                    window,
                    replies[index][slice(*span)],
                    truncation=True,
                    max_length=self.max_length,
                    return_offsets_mapping=True,
                    split_special_tokens=True,
                ),
            )
            for number, (index, span) in enumerate(claims)
            for window in self._split_source(
                examples[index].knowledge or examples[index].context.strip(),
                self.max_length - self._count_tokens(replies[index][slice(*span)]) - 4,
            )
        ]
        flagged: dict[int, set[Span]] = {}
        for (number, encoding), logits in zip(
            inputs, self._run_model([encoding for _, encoding in inputs]), strict=True
        ):
            start, end = claims[number][1]
            if self.entailment_index is None:
                tokens = zip(
                    encoding["offset_mapping"], encoding.sequence_ids(), logits.argmax(-1).tolist(), strict=False
                )
                spans = {(start + a, start + b) for (a, b), sequence, label in tokens if sequence == 1 and label}
            else:
                spans = set() if logits.argmax() == self.entailment_index else {(start, end)}
            flagged[number] = flagged.get(number, spans) & spans
        errors: list[list[Span]] = [[] for _ in replies]
        for number, (index, _) in enumerate(claims):
            errors[index] += sorted(flagged[number])
        return errors

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _split_claims(self, reply: str) -> list[Span]:
        """A token classifier gets the whole reply if that fills at most half of its input."""
        is_whole = self.entailment_index is None and 0 < self._count_tokens(reply) <= self.max_length // 2
        return [(0, len(reply))] if is_whole else split_sentences(reply)

    def _split_source(self, source: str, token_count: int) -> list[str]:
        offsets = self.tokenizer(source, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
            "offset_mapping"
        ]
        size = max(token_count, self.max_length // 2)
        overlap = min(_WINDOW_OVERLAP, size // 4)
        windows = (offsets[start : start + size] for start in range(0, max(len(offsets) - overlap, 1), size - overlap))
        return [source[window[0][0] : window[-1][1]] if window else "" for window in windows]

    @torch.inference_mode()
    def _run_model(self, encodings: list[Any]) -> list[Tensor]:
        order, results = (
            sorted(range(len(encodings)), key=lambda index: len(encodings[index]["input_ids"])),
            dict[int, Tensor](),
        )
        for start in track_progress(range(0, len(order), _BATCH_SIZE), "Checking"):
            indices = order[start : start + _BATCH_SIZE]
            features = [{key: value for key, value in encodings[i].items() if key != "offset_mapping"} for i in indices]
            batch = self.tokenizer.pad(features, padding_side="right", return_tensors="pt").to(self.model.device)
            results.update(zip(indices, self.model(**batch).logits.cpu(), strict=True))
        return [results[index] for index in range(len(encodings))]
