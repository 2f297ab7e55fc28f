"""The transformers backbone against transformers itself, on tiny random models."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from negaposi_recipe.data.packing import pack
from negaposi_recipe.data.prefix_tree import get_batch_format
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.generation.fallback import build_generator
from negaposi_recipe.generation.requests import GenerationRequest
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.models.probe import select_model_mode
from negaposi_recipe.models.transformers_backbone import TransformersBackbone
from negaposi_recipe.types import Prompt, Triplet
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_json, write_json
from tests.support.models import FAMILIES, SIZES, compute_logits, load_decoder, save_model
from tests.support.reference import compute_three_pass_loss
from tests.support.runs import MINING, read_replies, read_steps, read_weights, run_training, save_jsonl

LOSS = NegaPosiLoss(1.1, 0.5, 0.8, 0.7)
GQA = SIZES | {"num_key_value_heads": 2, "pad_token_id": 1}
WINDOWED = GQA | {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
# Each model type's settings, and why it cannot share prefixes.
ARCHITECTURES = {
    "qwen3": (GQA | {"head_dim": 16}, None),
    "gemma3_text": (WINDOWED, None),
    "gemma3": ({"text_config": WINDOWED, "vision_config": VISION, "mm_tokens_per_image": 4}, None),
    "smollm3": (GQA | {"no_rope_layers": [1, 0]}, None),
    "olmo2": (GQA, None),
    "phi3": (GQA, None),
    "gpt_neox": (SIZES, None),
    "llama": (GQA | {"attention_bias": True}, None),
    "qwen3_moe": (GQA | EXPERTS, None),
    "gemma2": (WINDOWED, "soft-capped attention scores"),
    "granite": (GQA | {"logits_scaling": 4.0}, "scaled or soft-capped logits"),
    "phi": (GQA, "an LM head with a bias"),
    "lfm2": (GQA | {"layer_types": ["conv", "full_attention"]}, "layers without standard attention"),
    "mamba": ({"vocab_size": 640, "hidden_size": 24, "num_hidden_layers": 2, "state_size": 4}, "unshared rows"),
}


def save_architecture(directory, model_type, tokenizer, **changes):
    return save_model(
        directory, transformers.AutoConfig.for_model(model_type, **ARCHITECTURES[model_type][0] | changes), tokenizer
    )


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request, tmp_path_factory, small_vocabulary):
    return save_architecture(tmp_path_factory.mktemp(request.param), request.param, small_vocabulary), ARCHITECTURES[
        request.param
    ][1]


def test_loss_gradients_and_replies_match_transformers(architecture, capsys):
    directory, reason = architecture
    model, reference = load_decoder(directory).requires_grad_(), AutoModelForCausalLM.from_pretrained(directory)
    assert model.shares_prefixes == (reason is None) and (reason or "") in capsys.readouterr().err
    triplets = triplet_dataset(ChatTokenizer(directory, 512), "demo", negatives=2)[:2]
    loss, expected = (
        model(pack(triplets, get_batch_format(model, torch.float32)), LOSS)[0],
        compute_three_pass_loss(reference, triplets, LOSS),
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    loss.backward(), expected.backward()
    for (name, parameter), other in zip(model.model.named_parameters(), reference.parameters(), strict=True):
        assert other.grad is None or (parameter.grad - other.grad).norm() <= 2e-4 * other.grad.norm() + 1e-4, name

    requests = [GenerationRequest(triplet.prompt.tokens, triplet.positive) for triplet in triplets]
    for request in build_generator(model).generate(requests, [], 4, 512):
        tokens = torch.tensor([request.prompt + request.tokens])
        assert request.tokens == reference(tokens).logits[0, -5:-1].argmax(-1).tolist()
    expected_nll = compute_three_pass_loss(reference, triplets, NegaPosiLoss(nega=0)).item()
    assert sum(request.reference_nll for request in requests) == pytest.approx(expected_nll, rel=1e-5)


@pytest.mark.parametrize(
    "overrides", [(), ("lora.rank=2", "enable_activation_checkpointing=true")], ids=["full", "lora"]
)
def test_the_export_is_the_trained_model(architecture, tmp_path, trained_logits, overrides):
    directory, _ = architecture
    run = run_training(
        directory, tmp_path, *overrides, "optimizer.lr=2e-2", "max_steps=2", "batch_size=2", "validation.max_examples=1"
    )
    (expected,), base = trained_logits, AutoModelForCausalLM.from_pretrained(directory)
    assert (expected - compute_logits(base)).abs().max() > 0.01
    exported, info = AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert not any(info.values()) and exported.state_dict().keys() == base.state_dict().keys()
    torch.testing.assert_close(compute_logits(exported), expected, atol=1e-4, rtol=0)
    if overrides:
        torch.testing.assert_close(
            compute_logits(peft.PeftModel.from_pretrained(base, run / "adapter")), expected, atol=1e-4, rtol=0
        )
        assert AutoTokenizer.from_pretrained(run / "adapter").chat_template


@pytest.mark.parametrize(
    "overrides",
    [(), ("lora.rank=2",), ("lora.rank=2", "lora.quantize=true", *MINING)],
    ids=["full", "lora", "qlora with mining"],
)
def test_both_backends_give_the_same_run(tmp_path, small_vocabulary, uneven_data, overrides):
    directory = save_model(tmp_path / "base", FAMILIES["qwen2"], small_vocabulary)
    overrides = *uneven_data, *overrides, "eval.max_examples=5"
    expected = run_training(directory, tmp_path / "torchtune", *overrides, "max_steps=7")
    for step_count in 3, 7:  # resumes
        run = run_training(
            directory, tmp_path / "transformers", *overrides, f"max_steps={step_count}", "backend=transformers"
        )
    assert [line["loss"] for line in read_steps(run)] == pytest.approx(
        [line["loss"] for line in read_steps(expected)], rel=1e-4
    )
    torch.testing.assert_close(read_weights(run), read_weights(expected), atol=2e-5, rtol=0)
    assert read_replies(run) == read_replies(expected)


@pytest.mark.parametrize("quantize", [False, True])
def test_lora_on_conv1d_layers_is_exported(tiny, tmp_path, trained_logits, quantize):
    run = run_training(tiny, tmp_path, "backend=transformers", "lora.rank=2", f"lora.quantize={quantize}")
    torch.testing.assert_close(
        compute_logits(AutoModelForCausalLM.from_pretrained(run / "model")), trained_logits[0], atol=1e-4, rtol=0
    )


def test_real_smollm2_has_the_same_loss_on_both_backends(smollm):
    batch = pack(triplet_dataset(ChatTokenizer(smollm, 512), "demo")[:2])
    with torch.no_grad():
        actual, expected = (
            load_decoder(smollm, f"backend={name}")(batch, LOSS)[1] for name in ("transformers", "torchtune")
        )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


def test_a_mixture_of_experts_keeps_its_auxiliary_loss(tmp_path, small_vocabulary):
    directory = save_architecture(tmp_path, "qwen3_moe", small_vocabulary, router_aux_loss_coef=0.5)
    model, reference = load_decoder(directory).requires_grad_(), AutoModelForCausalLM.from_pretrained(directory)
    tokens = torch.arange(5, 40)[None]
    loss = model(pack([Triplet(Prompt("", [5], ()), tokens[0, 1:].tolist(), [])]), LOSS)[0] / 34
    output = reference(tokens[:, :-1], output_router_logits=True)
    expected = 1.1 * torch.nn.functional.cross_entropy(output.logits[0], tokens[0, 1:]) + 0.5 * output.aux_loss
    loss.backward(), expected.backward()
    torch.testing.assert_close(
        [loss, *(p.grad for p in model.parameters())], [expected, *(p.grad for p in reference.parameters())]
    )


def test_the_probe_finds_mixing_outside_attention(tmp_path, small_vocabulary, capsys):
    model = TransformersBackbone(
        AutoModelForCausalLM.from_pretrained(
            save_architecture(tmp_path, "qwen3", small_vocabulary), dtype=torch.bfloat16
        )
    )
    model.blocks[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-3 * output.cumsum(1))
    select_model_mode(model, 512)
    assert not model.shares_prefixes and "mix tokens outside attention" in capsys.readouterr().err


def test_a_stored_head_wins_over_tie_word_embeddings(tmp_path, small_vocabulary):
    directory = save_model(tmp_path, FAMILIES["llama2"], small_vocabulary)
    write_json(directory / "config.json", read_json(directory / "config.json") | {"tie_word_embeddings": True})
    torch.testing.assert_close(
        compute_logits(load_decoder(directory)), compute_logits(AutoModelForCausalLM.from_pretrained(directory))
    )


@pytest.mark.parametrize(("backend", "tied"), [("torchtune", True), ("torchtune", False), ("transformers", True)])
def test_lora_learns_an_untrained_end_of_turn_token(tmp_path, small_vocabulary, trained_logits, backend, tied):
    directory = save_model(tmp_path / "base", LlamaConfig(**SIZES, tie_word_embeddings=tied), small_vocabulary)
    base = AutoModelForCausalLM.from_pretrained(directory)
    base.lm_head.weight.data[[0, *range(600, 640)]] = 0.001 * torch.randn(41, 48)
    base.save_pretrained(directory)
    data = save_jsonl(tmp_path / "d.jsonl", [{"history": f"Is it {n}?", "response": "It is."} for n in range(60)])
    overrides = (
        f"dataset.source={data}",
        f"backend={backend}",
        "lora.rank=4",
        "max_steps=40",
        "optimizer.lr=1e-2",
        "eval.max_examples=6",
    )
    runs = [
        run_training(directory, tmp_path / flag, *overrides, f"lora.train_stop_token={flag}", name="sft")
        for flag in ("auto", "false")
    ]
    assert [read_json(run / "metrics.json")["test"]["cut_off"] for run in runs] == [0, 100]
    for model in (
        AutoModelForCausalLM.from_pretrained(runs[0] / "model"),
        peft.PeftModel.from_pretrained(base, runs[0] / "adapter"),
    ):
        torch.testing.assert_close(compute_logits(model), trained_logits[0], atol=1e-4, rtol=0)


def test_a_tokenizer_with_more_ids_than_embeddings_is_refused(tmp_path, small_vocabulary):
    directory = save_architecture(tmp_path / "base", "qwen3", small_vocabulary, vocab_size=500)
    with pytest.raises(UserError, match="ids up to 599, but the model has only 500"):
        run_training(directory, tmp_path / "run")
