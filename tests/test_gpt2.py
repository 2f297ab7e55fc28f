"""Real GPT-2 against transformers."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from negaposi_recipe.data.packing import pack
from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.models import gpt2 as layout
from negaposi_recipe.models.checkpointer import Checkpointer
from tests.support.models import compute_logits, load_decoder
from tests.support.reference import compute_three_pass_loss
from tests.support.runs import ROOT

PAPER = NegaPosiLoss(1, 0.5, 0.8, 1)


@pytest.fixture(scope="module")
def models(gpt2):
    return load_decoder(gpt2).requires_grad_(), AutoModelForCausalLM.from_pretrained(gpt2).eval()


@torch.no_grad()
def test_logits_match(models, gpt2, tokenizer, tmp_path):
    model, reference_model = models
    tokens = tokenizer.hf.encode("The ferry left Pellmouth at dawn, and nobody waved.")
    expected = reference_model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(compute_logits(model, tokens), expected, atol=3e-4, rtol=0)

    with torch.device("meta"):
        plain = layout.build_gpt2().eval()
    plain.load_state_dict(Checkpointer(str(gpt2), str(tmp_path)).load_checkpoint()["model"], assign=True)
    torch.testing.assert_close(plain(torch.tensor([tokens]))[0], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("corruption", ["sentence", "entity", "span"])
def test_loss_and_gradients_match_three_passes(models, tokenizer, corruption):
    model, reference_model = models
    triplets = triplet_dataset(tokenizer, "demo", corruption)[:3]
    assert sum(len(triplet.negatives) for triplet in triplets) >= 2
    model.zero_grad(), reference_model.zero_grad()
    loss, _ = model(pack(triplets), PAPER)
    # With AVX2, torch's fp32 softmax alone puts an error of 0.5% in GPT-2's gradient.
    expected = compute_three_pass_loss(reference_model, triplets, PAPER, torch.float64).float()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)

    loss.backward(), expected.backward()
    gradients = layout.convert_tune_to_hf({name: parameter.grad for name, parameter in model.named_parameters()})
    for name, parameter in reference_model.named_parameters():
        # test_packing.py holds the same comparison to 1e-6 in float64.
        assert (gradients[name] - parameter.grad).norm() <= 5e-4 * parameter.grad.norm(), name


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("from_pretrained(directory", 'from_pretrained(directory, attn_implementation="eager"'),
        ("bias(model.dtype)", "mask()"),
    ],
    ids=["eager", "boolean mask"],
)
def test_the_docs_own_loop_gives_our_loss(models, old, new):
    program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[-1]
    assert old in program
    exec(program.replace(old, new), names := {})
    with torch.no_grad():
        torch.testing.assert_close(names["terms"].loss, models[0](names["batch"], PAPER)[0], rtol=1e-5, atol=0)
