"""Generation through transformers' `generate`, for models that the KV cache cannot represent."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
lazy from transformers import GenerationConfig

from negaposi_recipe.generation.decoding import TextGenerator
from negaposi_recipe.generation.likelihood import compute_reply_logprobs
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.generation.sampling import draw_uniforms, sample_next_tokens
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.probe import are_logits_close
from negaposi_recipe.models.transformers_backbone import TransformersBackbone
from negaposi_recipe.ops.linear import get_compute_dtype
from negaposi_recipe.utils.attributes import replace_attribute
from negaposi_recipe.utils.device import move_to_device

BATCH_SIZE = 32


class TransformersGenerator:
    """Has the `generate` method of `TextGenerator`, with the same sampling and stopping."""

    def __init__(self, model: TransformersBackbone) -> None:
        self.model = model
        self._supports_padding: bool | None = None

    @torch.inference_mode()
    def generate(
        self,
        requests: Sequence[GenerationRequest],
        stop_tokens: Collection[int],
        max_new_tokens: int,
        max_seq_len: int,
        sampling: SamplingParams | None = None,
    ) -> Iterator[GenerationRequest]:
        with_references = [request for request in requests if request.reference]
        logprobs = compute_reply_logprobs(
            self.model, [(request.prompt, request.reference) for request in with_references]
        )
        for request, values in zip(with_references, logprobs, strict=True):
            request.reference_nll = -values.sum().item()
        if self._supports_padding is None:
            self._supports_padding = self._check_padding()

        def get_group_key(request: GenerationRequest) -> tuple[int, int]:
            return min(max_new_tokens, max_seq_len - len(request.prompt)), 0 if self._supports_padding else len(
                request.prompt
            )

        for (limit, _), group in groupby(sorted(requests, key=lambda request: len(request.prompt)), get_group_key):
            members = list(group)
            for start in range(0, len(members), BATCH_SIZE):
                self._generate_batch(members[start : start + BATCH_SIZE], stop_tokens, limit, sampling)
                yield from members[start : start + BATCH_SIZE]

    def _generate_batch(
        self,
        requests: list[GenerationRequest],
        stop_tokens: Collection[int],
        limit: int,
        sampling: SamplingParams | None,
    ) -> None:
        def select_tokens(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = move_to_device(draw_uniforms(requests, sampling, 1)[0], logits.device)
            tokens = sample_next_tokens(logits, uniforms, sampling)
            for request, token in zip(requests, tokens.tolist(), strict=True):
                request.finished = request.finished or token in stop_tokens
                request.tokens += [] if request.finished else [token]
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        self._run_generate([request.prompt for request in requests], limit, select_tokens, stop_tokens)

    def _check_padding(self) -> bool:
        """Return whether left padding leaves the logits unchanged. Some recurrent models ignore the mask."""
        logits: list[Tensor] = []

        def record_logits(_: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores[0])
            return scores

        for prompts in [[5, 6, 7]], [[5, 6, 7], list(range(8, 20))]:
            self._run_generate(prompts, 1, record_logits, ())
        return are_logits_close(logits[1], logits[0], get_compute_dtype(self.model.lm_head_weight))

    def _run_generate(
        self, prompts: list[list[int]], limit: int, processor: Callable[..., Tensor], stop_tokens: Collection[int]
    ) -> None:
        width, model = max(map(len, prompts)), self.model.model
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        mask = torch.tensor(
            [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=tokens.device
        )
        settings = GenerationConfig(max_new_tokens=limit, eos_token_id=list(stop_tokens) or None, pad_token_id=0)
        with replace_attribute(model, "generation_config", settings):  # without the model's penalties and sampling
            model.generate(tokens, attention_mask=mask, logits_processor=[processor])


Generator = TextGenerator | TransformersGenerator


def build_generator(model: Backbone, cuda_graphs: bool = True, center_logits: bool = False) -> Generator:
    """Return the fastest exact generator for `model`. The options are those of `TextGenerator`."""
    if isinstance(model, TransformersBackbone) and not model.kv_shape:
        return TransformersGenerator(model)
    return TextGenerator(model, cuda_graphs, center_logits)
