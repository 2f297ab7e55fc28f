"""Token log-probabilities of given replies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from negaposi_recipe.data.microbatches import split_microbatches
from negaposi_recipe.data.packing import ScoredSequence, pack_sequences
from negaposi_recipe.data.prefix_tree import get_batch_format
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.utils.device import move_to_device

MAX_TOKENS = 2048  # per forward pass


@torch.no_grad()
def compute_reply_logprobs(model: Backbone, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Tensor]:
    """For each pair of prompt and reply tokens, return the log-probability of each reply token, on the CPU."""
    sequences = [ScoredSequence(prompt + reply[:-1], reply, None, 1.0) for prompt, reply in pairs]
    batch_format, results = get_batch_format(model, model.lm_head_weight.dtype), dict[int, Tensor]()
    for group in split_microbatches(sequences, MAX_TOKENS, batch_format.shares_prefixes):
        batch = move_to_device(pack_sequences(group, batch_format), model.device)
        logprobs = model(batch, None).compute_logprobs(batch.targets.posi.row, batch.targets.posi.token)
        results.update(zip(map(id, group), logprobs.cpu().split([len(item.reply) for item in group]), strict=True))
    return [results[id(sequence)] for sequence in sequences]
