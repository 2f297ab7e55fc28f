"""Random trees against three separate transformers passes, in float64."""

import functools
import subprocess
import sys
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from negaposi_recipe.data import attention_buckets
from negaposi_recipe.data.microbatches import split_microbatches
from negaposi_recipe.data.packing import list_sequences, pack, pack_sequences
from negaposi_recipe.data.prefix_tree import BatchFormat, PrefixTree
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.models import gpt2
from negaposi_recipe.ops import head
from negaposi_recipe.ops.attention import compute_tree_attention
from negaposi_recipe.ops.dropout import apply_dropout
from negaposi_recipe.types import Prompt, TokenizedNegative, Triplet
from tests.support.models import load_decoder
from tests.support.reference import compute_three_pass_loss
from tests.support.strategies import token_lists, triplet_lists

LOSS = NegaPosiLoss(1.1, 0.5, 0.8, 0.7)


@pytest.fixture(scope="module")
def models(tiny):
    return load_decoder(tiny).double().requires_grad_(), AutoModelForCausalLM.from_pretrained(tiny).double().eval()


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """So that these small trees too are cut into blocks, buckets and chunks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_buckets, "_MAX_BLOCK_QUERIES", 7)
        patch.setattr(attention_buckets, "_CPU_PADDING", (1.2, 20))
        patch.setattr(head, "CHUNK_LOGIT_COUNT", 1)
        patch.setattr(head, "_MIN_CHUNK_ROWS", 9)
        yield


@given(triplet_lists)
def test_loss_and_gradients_match_three_passes(models, triplets):
    model, reference_model = models
    model.zero_grad(), reference_model.zero_grad()
    loss, expected = model(pack(triplets), LOSS)[0], compute_three_pass_loss(reference_model, triplets, LOSS)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-7)
    (0.3 * loss).backward(), (0.3 * expected).backward()
    gradients = gpt2.convert_tune_to_hf({name: parameter.grad for name, parameter in model.named_parameters()})
    for name, parameter in reference_model.named_parameters():
        torch.testing.assert_close(gradients[name], parameter.grad, rtol=1e-6, atol=1e-6)


def test_a_gpu_attends_in_one_call_unless_a_prompt_is_far_longer(monkeypatch):
    monkeypatch.setattr(attention_buckets, "_MAX_BLOCK_QUERIES", 256)
    short = [Triplet(Prompt("", [i] * (20 + 8 * i), ()), [1, 2], []) for i in range(15)]
    long = Triplet(Prompt("", [20] * 2500, ()), [1, 2], [])
    counts = [len(pack(some, BatchFormat("cuda")).tree.layout.buckets.biases) for some in (short, [*short, long])]
    assert counts[0] == 1 < counts[1]


@given(triplet_lists)
@torch.no_grad()
def test_the_loss_of_a_batch_is_the_sum_over_its_examples(models, triplets):
    together = models[0](pack(triplets), LOSS)[1]
    torch.testing.assert_close(together, sum(models[0](pack([triplet]), LOSS)[1] for triplet in triplets))


@given(triplet_lists)
@torch.no_grad()
def test_a_transformers_model_takes_the_packed_batch(models, triplets):
    reference_model, batch = models[1], pack(triplets)
    tree = batch.tree
    logits = reference_model(
        tree.tokens[None], position_ids=tree.positions[None], attention_mask=tree.mask()[None, None]
    ).logits
    expected = compute_three_pass_loss(reference_model, triplets, LOSS).item()
    assert LOSS(logits[0, batch.rows], batch.targets).loss.item() == pytest.approx(expected, rel=1e-7)


@given(st.lists(st.lists(token_lists, min_size=1, max_size=3), min_size=1, max_size=4))
def test_there_is_one_node_for_each_distinct_prefix(families):
    prefixes = {tuple(s[: n + 1]) for family in families for s in family for n in range(len(s))}
    assert len(PrefixTree([s for family in families for s in family]).tokens) == len(prefixes)


@given(triplet_lists, st.integers(1, 80))
def test_microbatches_keep_every_sequence_and_the_token_limit(triplets, max_tokens):
    sequences = list_sequences(triplets)
    groups = split_microbatches(sequences, max_tokens)
    assert sorted(map(id, chain(*groups))) == sorted(map(id, sequences))
    for group in groups:
        assert len(pack_sequences(group).tree.tokens) <= max(max_tokens, 1.25 * len(group[0].inputs))
    assert (len(groups) == 1) or len(pack(triplets).tree.tokens) > max_tokens


def test_microbatches_are_cut_between_prompts_and_bound_their_keys():
    def make_triplet(token, negative_count):
        negatives = [TokenizedNegative([3 + n, 1], [True, False]) for n in range(negative_count)]
        return Triplet(Prompt("", [token] * 200, ()), [2] * 40, negatives)

    # A triplet has 241 nodes, so the third one fits except for its last negative.
    groups = split_microbatches(list_sequences([make_triplet(token, 2) for token in range(5)]), 3 * 241 - 1)
    assert [len(group) for group in groups] == [6, 6, 3]
    groups = split_microbatches(list_sequences([make_triplet(0, 100)]), 500)
    assert len(groups) == 6 and all(len(pack_sequences(group).tree.layout.key_indices) <= 4000 for group in groups)


def test_dropout_drops_its_share_and_its_gradient_follows():
    torch.manual_seed(0)
    x = torch.ones(401, 499, requires_grad=True)
    y = apply_dropout(x, 0.1)
    y.sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert y.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.equal(x.grad, y)
    assert not torch.equal(apply_dropout(x, 0.1), y)


def test_attention_with_dropout_is_right_on_average():
    torch.manual_seed(0)
    attend = functools.partial(compute_tree_attention, tree=PrefixTree([[1, 2, 3], [1, 2, 4, 5]]).to_tensors())
    q, k, v = torch.randn(3, 5, 2, 4)
    samples = torch.stack([attend(q, k, v, 0.2) for _ in range(1500)])
    assert samples.std(0).min() > 0
    torch.testing.assert_close(samples.mean(0), attend(q, k, v, 0), atol=0.08, rtol=0)


def test_the_parts_for_other_loops_import_no_torchtune():
    modules = ", ".join(f"negaposi_recipe.{name}" for name in ("data.packing", "loss", "evaluation.comparison"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torchtune' not in sys.modules"], check=True)
