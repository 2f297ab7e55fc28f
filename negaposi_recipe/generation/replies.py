"""Generates replies to examples, as the records of `generations/<split>.jsonl`."""

from collections.abc import Sequence
from typing import Any

from negaposi_recipe.data.replies import get_good_reply
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.generation.fallback import Generator
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.types import Example, Prompt
from negaposi_recipe.utils.logging import log_warning, track_progress


def build_generation_prompt(tokenizer: ChatTokenizer, example: Example, max_new_tokens: int) -> Prompt | None:
    """Encode the prompt with room for `max_new_tokens` if possible, otherwise for at least one token."""
    return tokenizer.encode_prompt(example, min(max_new_tokens, tokenizer.max_seq_len // 2)) or tokenizer.encode_prompt(
        example, 1
    )


def generate_replies(
    generator: Generator,
    tokenizer: ChatTokenizer,
    examples: Sequence[Example],
    max_new_tokens: int,
    sampling: SamplingParams | None = None,
    description: str | None = "Generating",
) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    requests: dict[int, GenerationRequest] = {}
    for index, example in enumerate(examples):
        prompt = build_generation_prompt(tokenizer, example, max_new_tokens)
        records.append(
            {
                "id": example.id,
                "dialogue_id": example.dialogue_id,
                "prompt": prompt.text if prompt else "",
                "knowledge": example.knowledge,
                "reference": example.response.strip(),
                "prediction": "",
                "finished": False,
            }
        )
        if prompt:
            reference = _encode_reference(tokenizer, example)
            requests[index] = GenerationRequest(
                prompt.tokens, reference[: tokenizer.max_seq_len - len(prompt.tokens)], example.id
            )
    if skipped_count := len(examples) - len(requests):
        log_warning(
            f"{skipped_count} examples got an empty reply: the knowledge and system message alone exceed max_seq_len."
        )
    completed = generator.generate(
        list(requests.values()), tokenizer.stop_tokens, max_new_tokens, tokenizer.max_seq_len, sampling
    )
    for _ in (
        track_progress(completed, description, total=len(requests), unit="reply", smoothing=0.01)
        if description
        else completed
    ):
        pass
    for index, request in requests.items():
        records[index].update(prediction=tokenizer.decode(request.tokens), finished=request.finished)
        if request.reference:
            records[index].update(
                reference_nll=round(request.reference_nll, 5), reference_tokens=len(request.reference)
            )
    return records


def _encode_reference(tokenizer: ChatTokenizer, example: Example) -> list[int]:
    """Return no tokens if there is no reference, or if the template renders it after a different prompt."""
    if not example.response:
        return []
    encoded = tokenizer.encode_reply(example, get_good_reply(example))
    return [] if encoded.prompt_trim else encoded.tokens
