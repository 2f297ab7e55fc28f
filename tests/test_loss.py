from math import log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from negaposi_recipe.batch import Targets, TokenTargets
from negaposi_recipe.config.loader import load_config
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.ops.head import Head
from negaposi_recipe.ops.logprobs import compute_token_logprobs


def make_targets(*entries):
    rows, tokens, weights = zip(*entries, strict=True) if entries else ((), (), ())
    return TokenTargets(
        torch.tensor(rows, dtype=torch.long), torch.tensor(tokens, dtype=torch.long), torch.tensor(weights)
    )


def test_terms_match_closed_form_values():
    logits = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]]).log() + 7
    targets = Targets(posi=make_targets((0, 0, 1.0)), kept=make_targets((1, 2, 0.5)), error=make_targets((0, 1, 0.5)))
    terms = NegaPosiLoss(1, 0.5, 0.8, kept=0.25)(logits, targets)
    posi, kept, error = -log(0.5), -0.5 * log(0.3), -0.5 * log(0.3)
    nega = -0.5 * log(0.7) + 0.25 * kept
    assert list(terms) == pytest.approx([posi + 0.5 * nega + 0.8 * error, posi, nega, error, kept, 0.15], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("margin", [40.0, 1000.0])
def test_an_error_whose_probability_rounds_to_one_is_pushed_down_hardest(dtype, margin):
    logits = torch.tensor([[margin, 0, 0]], dtype=dtype, requires_grad=True)
    loss = NegaPosiLoss(nega=1)(logits, Targets(make_targets(), make_targets(), make_targets((0, 0, 1.0)))).loss
    loss.backward()
    assert loss.item() == pytest.approx(margin - log(2), rel=1e-5)
    assert logits.grad[0].tolist() == pytest.approx([1, -0.5, -0.5], rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("error", "margin", "gradient"), [(0.8, 1000.0, -0.8), (0, 40.0, 0.5 * 2.1242e-18)])
def test_an_error_whose_probability_rounds_to_zero_still_has_its_gradient(dtype, error, margin, gradient):
    logits = torch.tensor([[-margin, 0, 0]], dtype=dtype, requires_grad=True)
    loss = NegaPosiLoss(1, 0.5, error)(logits, Targets(make_targets(), make_targets(), make_targets((0, 0, 1.0)))).loss
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()
    assert logits.grad[0, 0].item() == pytest.approx(gradient, rel=1e-2, abs=0)


@pytest.mark.parametrize(("gold", "expected"), [((), 0.8 / 1.3), (((0, 1, 1.0),), 0.8 / 2.3)])
def test_the_papers_weights_hold_an_error_at_the_documented_probability(gold, expected):
    logits = torch.zeros(1, 2, requires_grad=True)
    for _ in range(100):
        loss = NegaPosiLoss(1, 0.5, 0.8, 1)(
            logits, Targets(make_targets(*gold), make_targets(), make_targets((0, 0, 1.0)))
        ).loss
        logits.data -= 0.5 * torch.autograd.grad(loss, logits)[0]
    assert logits.softmax(-1)[0, 0].item() == pytest.approx(expected, abs=1e-3)


def test_the_defaults_are_those_of_suppress():
    loss, weights = NegaPosiLoss(), load_config("suppress").loss
    assert (loss.posi, loss.nega, loss.error, loss.kept) == (weights.posi, weights.nega, 0, 0)


def test_negative_weights_are_refused():
    with pytest.raises(ValueError, match=r"loss\.nega must be >= 0, got -1"):
        NegaPosiLoss(nega=-1)


@given(st.integers(0, 10**6), st.sampled_from([0.1, 3.0, 12.0]))
def test_logprobs_and_their_gradients_match_log_softmax(seed, scale):
    torch.manual_seed(seed)
    logits = (scale * torch.randn(3, 4, dtype=torch.float64)).requires_grad_()
    rows, tokens, weights = torch.randint(3, (9,)), torch.randint(4, (9,)), torch.randn(2, 9)
    log_p = logits.log_softmax(-1)[rows]
    expected = torch.stack([log_p[range(9), tokens], log_p.scatter(1, tokens[:, None], -torch.inf).logsumexp(-1)])
    actual = torch.stack(compute_token_logprobs(logits, rows, tokens))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((weights * result).sum(), logits) for result in (actual, expected))
    )


def test_bf16_probabilities_do_not_depend_on_an_offset_of_the_logits():
    torch.manual_seed(0)
    hidden, weight = torch.randn(32, 16).bfloat16().float(), torch.randn(50, 16) / 4 + 25  # logits near 100, as GPT-2's
    expected = (hidden.double() @ weight.double().T).log_softmax(-1)
    with torch.autocast("cpu", torch.bfloat16):
        head = Head(hidden, weight)
        selected, logits = head.compute_logprobs(torch.arange(32), torch.arange(32)), head.get_logits(slice(0, 32))
    assert (selected - expected.diagonal()).abs().max() < 0.03
    assert (logits.double().log_softmax(-1) - expected).abs().max() < 0.03
