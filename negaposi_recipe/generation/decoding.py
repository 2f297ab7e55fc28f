"""Generation with continuous batching: a finished reply's KV cache slot goes to a waiting prompt."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from negaposi_recipe.generation.kv_cache import KVCache
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.generation.sampling import draw_uniforms, sample_next_tokens
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.ops.cuda_graphs import GraphCache
from negaposi_recipe.ops.head import center_rows, compute_logprobs
from negaposi_recipe.ops.linear import get_compute_dtype, linear_no_grad
from negaposi_recipe.utils.device import get_gpu_memory, move_to_device
from negaposi_recipe.utils.rounding import round_to_bucket, round_up

# On a GPU, each of these is per 16 GiB of its memory.
MAX_SLOTS = 256
CACHE_BYTES = 2**31
PREFILL_TOKENS = 2048
# On CUDA only:
STEPS_PER_SYNC = 4  # tokens decoded between checks for stop tokens
_LENGTH_STEP, _MIN_BATCH_BUCKET = 64, 32  # the granularity of graph shapes


class TextGenerator:
    """Generates with `model`, which must be in eval mode. Its weights may change in place between calls.

    Args:
        model: The decoder.
        cuda_graphs: Whether to replay decode steps as CUDA graphs. They keep the KV cache allocated between calls.
        center_logits: Whether to use a centered copy of the LM head, for a model that runs under bf16 autocast.
    """

    def __init__(self, model: Backbone, cuda_graphs: bool = True, center_logits: bool = False) -> None:
        assert model.kv_shape
        self.model, self.kv_shape = model, model.kv_shape
        self.graphs = GraphCache(model.device, cuda_graphs and model.has_static_shapes)
        self.steps_per_sync = STEPS_PER_SYNC if model.device.type == "cuda" else 1
        self._center_logits, self._memory_scale = center_logits, max(1, get_gpu_memory(model.device) // 2**34)
        weight = model.lm_head_weight.detach()
        self._head_weight = torch.empty_like(weight, dtype=torch.bfloat16) if center_logits else weight
        self._storage = torch.empty(0)

    @torch.inference_mode()
    def generate(
        self,
        requests: Sequence[GenerationRequest],
        stop_tokens: Collection[int],
        max_new_tokens: int,
        max_seq_len: int,
        sampling: SamplingParams | None = None,
    ) -> Iterator[GenerationRequest]:
        """Fill in the outputs of `requests`, and yield each when it ends. Greedy unless `sampling` is given."""

        def get_length_limit(request: GenerationRequest) -> int:
            return min(len(request.prompt) + max_new_tokens, max_seq_len)

        def append_tokens(first_slot: int, tokens_by_slot: list[list[int]]) -> Iterator[GenerationRequest]:
            for slot, tokens in reversed(list(enumerate(tokens_by_slot, first_slot))):
                request = active[slot]
                for token in tokens:
                    request.finished = token in stop_tokens
                    request.tokens += [] if request.finished else [token]
                    if request.finished or request.length >= get_length_limit(request):
                        last = active.pop()
                        if last is not request:  # keep the active slots contiguous
                            active[slot] = last
                            cache.move_slot(len(active), slot, last.length)
                        yield request
                        break

        if self._center_logits:
            self._head_weight.copy_(center_rows(self.model.lm_head_weight.float()))
        elif (weight := self.model.lm_head_weight).data_ptr() != self._head_weight.data_ptr():  # it is parametrized
            self._head_weight.copy_(weight)
        waiting = deque(sorted(requests, key=lambda request: -len(request.prompt)))
        active: list[GenerationRequest] = []
        while waiting:
            # Similar lengths share a cache: attention then reads little padding, and short prompts get more slots.
            limit = get_length_limit(waiting[0])
            cache = self._allocate_cache(limit, len(waiting))
            min_limit = 0 if self.graphs.enabled and len(waiting) <= len(cache.store) else 2 ** (limit.bit_length() - 1)
            group = deque(waiting.popleft() for _ in range(sum(get_length_limit(r) >= min_limit for r in waiting)))
            while group or active:
                if group and (first_slot := len(active)) <= len(cache.store) * 7 // 8:
                    active += [group.popleft() for _ in range(min(len(group), len(cache.store) - first_slot))]
                    yield from append_tokens(
                        first_slot, self._prefill_slots(cache, active[first_slot:], first_slot, sampling)
                    )
                if active:
                    yield from append_tokens(0, self._decode_tokens(cache, active, max_seq_len, sampling))
            cache.store = torch.empty(0)  # release the view before the next allocation
        if not self.graphs.enabled:
            self._storage = torch.empty(0)

    def _allocate_cache(self, length: int, request_count: int) -> KVCache:
        if self.graphs.enabled:
            length, request_count = round_up(length, _LENGTH_STEP), round_to_bucket(request_count, _MIN_BATCH_BUCKET)
        (layer_count, head_count, head_dim), dtype = self.kv_shape, get_compute_dtype(self._head_weight)
        slot_shape = torch.Size([layer_count, 2, head_count, length, head_dim])
        max_slots = self._memory_scale * min(MAX_SLOTS, CACHE_BYTES / (slot_shape.numel() * dtype.itemsize))
        size = max(1, min(request_count, int(max_slots))) * slot_shape.numel()
        if len(self._storage) < size or self._storage.dtype != dtype:
            self.graphs.clear()
            self._storage = torch.empty(0)  # free the old cache first
            self._storage = torch.zeros(size, dtype=dtype, device=self.model.device)
        return KVCache(self.model, self._storage[:size].view(-1, *slot_shape))

    def _prefill_slots(
        self, cache: KVCache, requests: list[GenerationRequest], first_slot: int, sampling: SamplingParams | None
    ) -> list[list[int]]:
        """Fill the slots from `first_slot`, set `reference_nll`, and return each request's first token."""
        device, first_states, logprobs, start = self.model.device, [], [], 0
        while start < len(requests):
            chunk = requests[start : start + self._memory_scale * PREFILL_TOKENS // len(requests[start].prompt) + 1]
            hidden = cache.prefill(chunk, first_slot + start)
            offsets = list(accumulate((len(request.reference) or 1 for request in chunk[:-1]), initial=0))
            first_states.append(hidden[move_to_device(torch.tensor(offsets), device)])
            if targets := [
                (offset + i, token)
                for offset, r in zip(offsets, chunk, strict=True)
                for i, token in enumerate(r.reference)
            ]:
                rows, tokens = move_to_device(torch.tensor(targets), device).T
                logprobs.append(compute_logprobs(hidden[rows], self._head_weight, tokens))
            start += len(chunk)
        if logprobs:
            for request, part in zip(
                requests, torch.cat(logprobs).cpu().split([len(r.reference) for r in requests]), strict=True
            ):
                request.reference_nll = -part.sum().item()
        logits, uniforms = (
            linear_no_grad(torch.cat(first_states), self._head_weight),
            draw_uniforms(requests, sampling, 1),
        )
        return sample_next_tokens(logits, move_to_device(uniforms[0], device), sampling)[:, None].tolist()

    def _decode_tokens(
        self, cache: KVCache, active: list[GenerationRequest], max_seq_len: int, sampling: SamplingParams | None
    ) -> list[list[int]]:
        """Return the next `steps_per_sync` tokens of each request. Those after the end of a reply are arbitrary."""
        count, length = len(active), max(request.length for request in active) + self.steps_per_sync - 1
        if self.graphs.enabled:
            count = min(round_to_bucket(count, _MIN_BATCH_BUCKET), len(cache.store))
            length = round_up(length, _LENGTH_STEP)
        length = min(length, cache.store.shape[-2])
        max_position = min(length, max_seq_len) - 1

        def run_step(state: Tensor, uniforms: Tensor) -> Tensor:
            logits = linear_no_grad(cache.decode_step(state[0], state[1], length), self._head_weight)
            return torch.stack([sample_next_tokens(logits, uniforms, sampling), (state[1] + 1).clamp(max=max_position)])

        inputs = (
            torch.tensor([[r.tokens[-1] for r in active], [r.length - 1 for r in active]]),
            draw_uniforms(active, sampling, self.steps_per_sync),
        )
        state, all_uniforms = move_to_device(
            [nn.functional.pad(x, (0, count - len(active))) for x in inputs], self.model.device
        )
        key, tokens = (count, length, max_position, cache.store.shape[1:], sampling), []
        for uniforms in all_uniforms:
            state = self.graphs.run(key, run_step, state, uniforms)
            tokens.append(state[0, : len(active)])
        return torch.stack(tokens, 1).tolist()
