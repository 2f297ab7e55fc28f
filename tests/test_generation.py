from collections import Counter
from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM

from negaposi_recipe.data import demo
from negaposi_recipe.generation import decoding
from negaposi_recipe.generation.decoding import TextGenerator
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from tests.support.models import load_decoder


def run_requests(model, requests, *options):
    assert len(list(TextGenerator(model).generate(requests, *options))) == len(requests)
    return requests


@pytest.mark.parametrize("slots", [3, 256])
def test_prompts_together_give_what_transformers_gives_each_alone(tiny, monkeypatch, slots):
    monkeypatch.setattr(decoding, "MAX_SLOTS", slots)
    rng, stops = Random(0), list(range(0, 600, 9))  # many stop tokens, so that replies end at different times
    prompts = [[7, 7, *rng.choices(range(600), k=rng.randrange(70))] for _ in range(25)]
    requests = [GenerationRequest(p, rng.choices(range(600), k=rng.randrange(4))) for p in [*prompts, prompts[0]]]
    reference_model = AutoModelForCausalLM.from_pretrained(tiny)
    for request in run_requests(load_decoder(tiny), requests, stops, 12, 512):
        prompt = torch.tensor([request.prompt])
        alone = reference_model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, eos_token_id=stops, pad_token_id=0
        )[0, prompt.shape[1] :].tolist()
        assert request.finished == (alone[-1] in stops)
        assert request.tokens == alone[: len(alone) - request.finished]
        if request.reference:
            labels = torch.tensor([[-100] * len(request.prompt) + request.reference])
            nll = reference_model(torch.tensor([request.prompt + request.reference]), labels=labels).loss * len(
                request.reference
            )
            assert request.reference_nll == pytest.approx(nll.item(), rel=1e-4)
    assert len({len(request.tokens) for request in requests}) > 3
    assert {request.finished for request in requests} == {True, False}


def test_bf16_picks_the_tokens_that_real_gpt2_picks_in_fp32(gpt2, tokenizer):
    text = " ".join(row["response"] for _, row in demo.build_splits()["valid"])
    tokens = tokenizer.hf.encode(text)[:150]
    expected = AutoModelForCausalLM.from_pretrained(gpt2)(torch.tensor([tokens])).logits[0].argmax(-1).tolist()
    requests = [GenerationRequest(tokens[: end + 1]) for end in range(len(tokens))]
    run_requests(load_decoder(gpt2, "eval.precision=bf16"), requests, [], 1, 512)
    missed = sum(request.tokens != [token] for request, token in zip(requests, expected, strict=True))
    assert missed <= 7  # uncentred logits miss twice as many


def test_a_reply_stops_at_the_end_of_the_context(tiny):
    (request,) = run_requests(load_decoder(tiny), [GenerationRequest([5] * 509)], [], 64, 512)
    assert (len(request.tokens), request.finished) == (3, False)


def test_sampling_follows_the_distribution_and_ignores_the_batch(tiny):
    model, sampling = load_decoder(tiny), SamplingParams(temperature=0.3, top_p=0.6, seed=1)
    requests = run_requests(model, [GenerationRequest([5, 6], key=str(n)) for n in range(2000)], [], 2, 512, sampling)
    assert (
        run_requests(model, [GenerationRequest([5, 6], key="7")], [], 2, 512, sampling)[0].tokens == requests[7].tokens
    )

    logits = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([[5, 6]])).logits[0, -1].detach()
    p, order = (logits / 0.3).softmax(-1).sort(descending=True)
    size = int((p.cumsum(0) < 0.6).sum()) + 1
    counts = Counter(request.tokens[0] for request in requests)
    assert set(counts) <= set(order[:size].tolist()) and len(counts) > 1
    assert [counts[t] / 2000 for t in order[:size].tolist()] == pytest.approx(
        (p[:size] / p[:size].sum()).tolist(), abs=0.03
    )
