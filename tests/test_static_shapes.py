"""What CUDA graphs rely on, checked without a GPU. A dense reference replaces the FlashAttention kernel."""

from collections import defaultdict
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.flat_batch import flatten_batch, unflatten_batch
from negaposi_recipe.data.packing import list_sequences, pack, pack_sequences
from negaposi_recipe.data.padding import pad_batch
from negaposi_recipe.data.prefix_tree import BatchFormat
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.generation import decoding
from negaposi_recipe.generation.decoding import TextGenerator
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.models import decoder
from negaposi_recipe.models.decoder import DecoderBlock
from negaposi_recipe.models.reference import compute_reference_head
from negaposi_recipe.objectives import build_objective
from negaposi_recipe.ops import attention, head, logprobs
from negaposi_recipe.ops.cuda_graphs import GraphCache
from negaposi_recipe.training.defaults import resolve_defaults
from negaposi_recipe.training.model_setup import load_for_training
from negaposi_recipe.utils.device import move_to_device
from tests.support.models import load_decoder
from tests.support.reference import compute_varlen_attention
from tests.support.strategies import triplet_lists

LOSS = NegaPosiLoss(1.1, 0.5, 0.8, 0.7)
FLASH = BatchFormat(flash_attention=True)


@pytest.fixture(scope="module")
def model(family):
    return load_decoder(family).double().requires_grad_()


@pytest.fixture(scope="module")
def dataset(family):
    return triplet_dataset(ChatTokenizer(family, 512), "demo", negatives=2)


def compute_gradients(model, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "run_flash_attention", compute_varlen_attention)
        patch.setattr(head, "CHUNK_LOGIT_COUNT", 1)  # several chunks once there are over 128 rows
        loss, terms = model(batch, LOSS)
        return terms, *torch.autograd.grad(loss, list(model.parameters()))


@settings(max_examples=15)
@given(triplet_lists)
def test_a_padded_batch_has_the_loss_and_gradients_of_the_unpadded_one(model, triplets):
    spec, buffer = flatten_batch(pad_batch(pack(triplets, FLASH)))
    actual = compute_gradients(model, unflatten_batch(spec, torch.from_numpy(buffer)))
    # torchtune's RMSNorm and RoPE compute in fp32.
    torch.testing.assert_close(actual, compute_gradients(model, pack(triplets)), atol=2e-5, rtol=1e-5)


@given(triplet_lists, st.sampled_from([1, 7, 60]))
def test_padding_segments_cover_every_slot_and_fit_the_kernels_limits(triplets, repeat_count):
    triplets = [t._replace(prompt=t.prompt._replace(tokens=t.prompt.tokens * repeat_count)) for t in triplets]
    tree = pad_batch(pack(triplets, FLASH)).tree
    query_counts, key_counts = tree.layout.query_offsets.diff(), tree.layout.key_offsets.diff()
    assert (query_counts.sum(), key_counts.sum()) == (len(tree.tokens), len(tree.layout.key_indices))
    assert torch.equal(query_counts > 0, key_counts > 0) and query_counts.min() >= 0
    assert key_counts.max() <= tree.layout.max_key_count and query_counts.max() <= tree.layout.max_key_count
    assert (query_counts <= key_counts).all()


@pytest.mark.parametrize("overrides", [(), ("lora.rank=2",)], ids=["full", "lora"])
def test_the_cuda_path_runs_on_the_meta_device(family, dataset, overrides):
    config = resolve_defaults(load_config("ours", ["dropout=0.1", *overrides]), family, torch.device("cpu"))
    model = load_for_training(config, family, DistributedContext(torch.device("cpu")), sharded=False)
    model.to("meta", torch.bfloat16).train()
    spec, buffer = flatten_batch(pad_batch(pack(dataset[:8], FLASH)))
    loss, _ = model(unflatten_batch(spec, torch.from_numpy(buffer).to("meta")), LOSS)
    loss.backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters() if parameter.requires_grad)
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


@pytest.mark.parametrize("name", ["DPOLoss", "DivergenceContrastLoss", "FirstTokenLoss"])
def test_group_losses_and_the_kl_term_run_on_the_meta_device(family, dataset, name):
    overrides = [f"loss=negaposi_recipe.group_loss.{name}", "loss.kl=1", "lora.rank=2"]
    config = resolve_defaults(load_config("suppress", overrides), family, torch.device("cpu"))
    model = load_for_training(config, family, DistributedContext(torch.device("cpu")), sharded=False)
    model.to("meta", torch.bfloat16).train()
    objective = build_objective(config.loss)
    spec, buffer = flatten_batch(pad_batch(pack_sequences(list_sequences(dataset[:8], objective.select_groups), FLASH)))
    batch = unflatten_batch(spec, torch.from_numpy(buffer).to("meta"))
    extra = objective.build_extra_terms(batch, lambda batch: compute_reference_head(model, batch), 1.0)
    model(batch, objective.loss, extra)[0].backward()
    assert batch.groups and all(parameter.grad.is_meta for parameter in model.parameters() if parameter.requires_grad)


def test_blocks_compile_once_for_all_layers_and_shapes(family, dataset, monkeypatch):
    graphs = []
    compiled = torch.compile(
        DecoderBlock.compute_output,
        dynamic=True,
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    monkeypatch.setattr(decoder, "_compile_block", lambda: compiled)
    torch.compiler.reset()
    model = load_decoder(family).requires_grad_().to("meta", torch.bfloat16).train()
    for block in model.layers:
        block.compile_training = True
    for size in 8, 16, 40:
        model(move_to_device(pad_batch(pack(dataset[:size], FLASH)), torch.device("meta")), LOSS)[0].backward()
    assert len(graphs) == 2  # the last layer selects rows


def test_a_step_traced_on_one_batch_gives_the_gradients_of_another(model, dataset, monkeypatch):
    monkeypatch.setattr(logprobs, "find_argmax", lambda logits: logits.argmax(-1))  # as on CUDA
    batches = defaultdict(list)
    for start in range(0, 120, 6):
        spec, buffer = flatten_batch(pad_batch(pack(dataset[start : start + 6], FLASH)))
        batches[spec].append((dataset[start : start + 6], torch.from_numpy(buffer)))
    spec, ((_, first), (triplets, second), *_) = max(batches.items(), key=lambda item: len(item[1]))
    traced = make_fx(lambda buffer: compute_gradients(model, unflatten_batch(spec, buffer)))(first)
    expected = compute_gradients(model, pack(triplets))
    with torch.no_grad():
        torch.testing.assert_close(traced(second), expected, atol=2e-4, rtol=1e-5)
        assert not torch.allclose(traced(first)[1], expected[1], atol=1e-2)


def test_decoding_with_padded_shapes_and_late_stop_checks_gives_the_same_replies(family, monkeypatch):
    """The generator as configured on CUDA, with eager calls in place of graphs."""
    rng, model = Random(0), load_decoder(family)
    prompts = [rng.choices(range(600), k=rng.randrange(1, 100)) for _ in range(40)]

    def generate_tokens(generator, sampling):
        requests = [GenerationRequest(prompt, key=str(n)) for n, prompt in enumerate(prompts)]
        list(generator.generate(requests, range(0, 600, 9), 12, 105, sampling))
        return [(request.tokens, request.finished) for request in requests]

    monkeypatch.setattr(GraphCache, "_capture_graph", lambda *_: None)
    monkeypatch.setattr(decoding, "MAX_SLOTS", 33)
    padded = TextGenerator(model)
    padded.graphs.enabled, padded.steps_per_sync = True, 4
    for sampling in None, SamplingParams(0.8, 0.9):
        assert generate_tokens(padded, sampling) == generate_tokens(TextGenerator(model), sampling)
