"""DPO against TRL, and the other group terms and the KL term against their formulas on transformers' logits."""

import math

import datasets
import numpy as np
import pytest
import torch
import trl
from torch.nn.functional import softplus
from transformers import AutoModelForCausalLM

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.models.gpt2 import convert_tune_to_hf
from negaposi_recipe.models.lora import merge_adapters
from negaposi_recipe.ops import head
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.training.defaults import resolve_defaults
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.utils.errors import UserError
from tests.support.runs import MINING, read_steps, run_training, save_jsonl

MARKED_PAIRS = [
    {
        "prompt": f"Who wrote {n}?\n",
        "chosen": f"It is by Ann Lee, from {n}.",
        "rejected": f"It is by [[Bo]], from {n} [[or so]].",
    }
    for n in range(4)
]
GROUP_LOSS = "loss=negaposi_recipe.group_loss."


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGIT_COUNT", 1)
    monkeypatch.setattr(head, "_MIN_CHUNK_ROWS", 9)


def run_perturbed_step(tiny, directory, name, *overrides):
    """Take one SGD step with a policy that differs from its reference.

    Return the loss, the gradient, the triplets, and the policy and its reference as transformers models.
    """
    source = save_jsonl(directory / "train.jsonl", MARKED_PAIRS).parent
    settings = "optimizer=torch.optim.SGD", "optimizer.lr=1", "clip_grad_norm=null", "dropout=0", "precision=fp32"
    context = DistributedContext(torch.device("cpu"))
    config = resolve_defaults(
        load_config(name, [f"dataset.source={source}", *settings, *overrides]), tiny, context.device
    )
    engine, triplets = Engine(config, tiny, context, 1), build_dataset(config, tiny)[:]
    torch.manual_seed(1)
    for parameter in engine.parameters.values():
        parameter.data = parameter.data + 0.03 * torch.randn_like(parameter)

    def export_weights():
        weights = {name: tensor.clone() for name, tensor in engine.gather_weights().items()}
        return convert_tune_to_hf(
            merge_adapters(engine.model, weights, config.lora, "fp32") if config.lora.rank else weights
        )

    policy, reference = (
        AutoModelForCausalLM.from_pretrained(tiny, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0) for _ in range(2)
    )
    policy.load_state_dict(before := export_weights(), strict=False)
    loss = engine.train_step(engine.collate(triplets), 1)()["loss"]
    return loss, {name: before[name] - tensor for name, tensor in export_weights().items()}, triplets, policy, reference


def assert_same_gradient(gradient, model):
    actual, expected = (
        torch.cat([tensor.flatten() for tensor in side])
        for side in zip(*((gradient[name], p.grad) for name, p in model.named_parameters()), strict=True)
    )
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("overrides", [(), ("tokens_per_pass=1",), ("lora.rank=2",)], ids=["whole", "split", "lora"])
def test_dpo_equals_trls(tiny, tmp_path, overrides):
    loss, gradient, triplets, policy, reference = run_perturbed_step(tiny, tmp_path, "dpo", "loss.beta=0.3", *overrides)
    arguments = trl.DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to=[])
    trainer = trl.DPOTrainer(policy, reference, arguments, train_dataset=datasets.Dataset.from_list(MARKED_PAIRS))
    rows = [
        {"prompt_ids": t.prompt.tokens, "chosen_ids": t.positive, "rejected_ids": t.negatives[0].tokens}
        for t in triplets
    ]
    (expected := trainer.compute_loss(policy, trainer.data_collator(rows))).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5) and abs(loss - math.log(2)) > 1e-3
    if "lora.rank=2" not in overrides:
        assert_same_gradient(gradient, policy)


def compute_distributions(model, triplet, reply):
    return model(torch.tensor([triplet.prompt.tokens + reply[:-1]])).logits[0, -len(reply) :].log_softmax(-1)


@pytest.mark.parametrize("term", ["first token", "contrast", "kl", "suppress"])
def test_a_term_matches_its_formula(tiny, tmp_path, term):
    overrides = {
        "first token": (f"{GROUP_LOSS}FirstTokenLoss", "loss.weight=300"),
        "contrast": (f"{GROUP_LOSS}DivergenceContrastLoss", "loss.weight=3"),
        "kl": ("loss=negaposi_recipe.loss.NegaPosiLoss", "loss.kl=3"),
        "suppress": ("loss.nega=0.5",),
    }[term]
    loss, gradient, triplets, policy, reference = run_perturbed_step(
        tiny, tmp_path, "suppress", "loss.nega=0", *overrides
    )
    token_count, total = sum(len(t.positive) for t in triplets), 0
    for t in triplets:
        ((tokens, errors, *_),), errors_at = (
            t.negatives,
            [i for i, is_error in enumerate(t.negatives[0].errors) if is_error],
        )
        good = compute_distributions(policy, t, t.positive)[range(len(t.positive)), t.positive]
        distributions = [compute_distributions(model, t, tokens) for model in (policy, reference)]
        bad = distributions[0][range(len(tokens)), tokens]
        runs = np.split(errors_at, np.flatnonzero(np.diff(errors_at) > 1) + 1)
        kl = torch.nn.functional.kl_div(*distributions, reduction="none", log_target=True).sum(-1)
        total += (
            -good.sum()
            + {
                "first token": -300 * sum(torch.log1p(-bad[run[0]].exp()) for run in runs),
                "contrast": 3 * softplus(bad[errors_at[0]] - good[errors_at[0]]),
                "suppress": 4 * softplus(bad[errors_at[0]] - good[errors_at[0]])
                - 0.5 * torch.log1p(-bad[errors_at].exp()).sum(),
                "kl": 3 * kl[~torch.tensor(errors)].sum(),
            }[term]
        )
    (total / token_count).backward()
    assert loss == pytest.approx(total.item() / token_count, rel=1e-5)
    assert_same_gradient(gradient, policy)


@pytest.mark.parametrize("overrides", [(), ("backend=transformers", "lora.rank=2")], ids=["full", "peft"])
def test_dpo_works_with_mining(tiny, tmp_path, overrides):
    steps = read_steps(
        run_training(
            tiny, tmp_path, *MINING, *overrides, "dataset.corruption=null", "loss.posi=1", "max_steps=6", name="dpo"
        )
    )
    assert ["loss_group" in line for line in steps] == [False] * 3 + [True] * 3
    assert steps[3]["loss_group"] != pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(("overrides", "expected"), [((), 1), ((f"{GROUP_LOSS}FirstTokenLoss",), 8)])
def test_bad_replies_alone_get_the_kl_term_by_default(tiny, tmp_path, overrides, expected):
    save_jsonl(tmp_path / "train.jsonl", [{"history": "Who?", "rejected": "It is [[Bo]]."}])
    run = run_training(tiny, tmp_path / "run", f"dataset.source={tmp_path}", *overrides, name="suppress")
    assert RunDirectory(run).read_config().loss.kl == expected and read_steps(run)[-1]["loss_kl"] > 0


def test_one_bad_reply_among_pairs_does_not_enable_the_kl_term(tiny, tmp_path):
    save_jsonl(tmp_path / "train.jsonl", [*MARKED_PAIRS, {"prompt": "Who?\n", "rejected": "It is [[Bo]]."}])
    run = run_training(tiny, tmp_path / "run", f"dataset.source={tmp_path}", name="suppress")
    assert RunDirectory(run).read_config().loss.kl == 0


def test_dpo_refuses_data_without_pairs(tiny, tmp_path):
    save_jsonl(tmp_path / "train.jsonl", [{"history": "Who?", "rejected": "It is [[Bo]]."}])
    with pytest.raises(UserError, match="both a good and a bad reply"):
        run_training(tiny, tmp_path / "run", f"dataset.source={tmp_path}", name="dpo")
