"""Checks whether a transformers model is exact on a prefix tree, by running it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.transformers_backbone import TransformersBackbone
from negaposi_recipe.ops.linear import get_compute_dtype, linear_no_grad
from negaposi_recipe.utils.errors import get_first_line
from negaposi_recipe.utils.logging import log_info

# Two sequences that share three tokens, as the nodes of their tree.
_SEQUENCES = [11, 23, 5, 31, 7, 19, 3], [11, 23, 5, 37, 13, 29, 17, 2]
_PATHS = [0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 7, 8, 9, 10, 11]


def select_model_mode(backbone: Backbone, max_seq_len: int | str) -> None:
    """Select the fastest mode of a transformers backbone that is exact for up to `max_seq_len` tokens."""
    if not isinstance(backbone, TransformersBackbone):
        return
    model, was_training = backbone.model, backbone.model.training
    model.eval()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            backbone.kv_shape = _probe_tree(backbone, int(max_seq_len))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's own code can fail in any way under another attention function
        reason = (
            str(error)
            if isinstance(error, NotImplementedError)
            else f"a forward pass that fails on a tree ({get_first_line(error)})"
        )
        log_info(
            f"This {model.config.model_type} model has {reason}, "
            "so it runs on unshared rows through its own forward pass."
        )
        backbone.shares_prefixes = backbone.has_static_shapes = False
    model.train(was_training)


def are_logits_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare up to the rounding of a forward pass in `dtype`."""
    tolerance = 0.05 if dtype.itemsize == 2 else 1e-4
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _probe_tree(backbone: TransformersBackbone, max_seq_len: int) -> tuple[int, int, int] | None:
    """Return the backbone's `kv_shape`. Raise `NotImplementedError` with the feature that makes a tree inexact."""
    (embedding, head), device = backbone.token_modules, backbone.device
    if head is None or any(p is not head.weight and (p.requires_grad or p.dim() == 1) for p in head.parameters()):
        raise NotImplementedError("an LM head with a bias or an adapter")
    tokens = torch.tensor(_SEQUENCES[0] + _SEQUENCES[1][3:], device=device)
    positions = torch.tensor([*range(7), *range(3, 8)], device=device)
    mask = torch.tensor(
        [[any(q in path and k in path for path in _PATHS) for k in range(12)] for q in range(12)], device=device
    ).tril()
    calls, embeddings, states = [], [], []

    def compute_attention(index: int, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None) -> Tensor:
        calls.append((index, window, k.shape[1:], v.shape[1:]))
        visible = mask & (positions[:, None] - positions < (window or len(mask)))
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)

    def record_embeddings(_: Any, __: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    def record_states(hidden: Tensor) -> Tensor:
        states.append(hidden)
        return marker.clone()

    marker = torch.linspace(-200, 200, len(head.weight), device=device).expand(1, len(tokens), -1)
    with embedding.register_forward_hook(record_embeddings):
        logits = backbone.run_nodes(
            tokens, positions, lambda i: functools.partial(compute_attention, i), record_states
        ).logits
    if [call[0] for call in calls] != list(range(len(backbone.blocks))):
        raise NotImplementedError("layers without standard attention")
    if not torch.equal(logits, marker):
        raise NotImplementedError("scaled or soft-capped logits")
    _check_windows(backbone.text_config, [call[1] for call in calls], max_seq_len)
    # In any precision, the second branch must have exactly zero gradient with respect to the first.
    (gradient,) = torch.autograd.grad(states[0][7:].float().square()[:, ::2].sum(), embeddings[0])
    if gradient[0, 3:7].any():
        raise NotImplementedError("layers that mix tokens outside attention")
    with torch.no_grad():
        for sequence, path in zip(_SEQUENCES, _PATHS, strict=True):
            expected = backbone.model(input_ids=torch.tensor([sequence], device=device), use_cache=False).logits[0]
            if not are_logits_close(
                linear_no_grad(states[0][path], head.weight), expected, get_compute_dtype(head.weight)
            ):
                raise NotImplementedError("logits that differ on a tree")
    (key_shape, *other_shapes) = {shape for call in calls for shape in call[2:]}
    return None if other_shapes else (len(calls), key_shape[0], key_shape[1])


def _check_windows(config: Any, windows: list[int | None], max_seq_len: int) -> None:
    """The probe is shorter than any real window, so compare what the layers pass with what the config declares."""
    size = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention" if size else "full_attention"] * len(
        windows
    )
    for layer_type, window in zip(layer_types, windows, strict=False):
        if layer_type not in ("full_attention", "sliding_attention"):
            raise NotImplementedError(f"{layer_type} layers")
        if layer_type == "sliding_attention" and size and size < max_seq_len and window != size:
            raise NotImplementedError("a sliding window that exists only in its attention mask")
