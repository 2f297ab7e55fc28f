"""Every family against transformers and peft: tiny random models, and real SmolLM2."""

import json
import shutil

import pytest
import sentencepiece
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, MistralConfig

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data import demo
from negaposi_recipe.data.packing import pack
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset, triplet_dataset
from negaposi_recipe.generation.decoding import TextGenerator
from negaposi_recipe.generation.requests import GenerationRequest
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.models.backends import resolve_backend, resolve_max_seq_len
from negaposi_recipe.types import Corpus, Example, Negative, build_history
from negaposi_recipe.utils.errors import UserError
from tests.support.models import FAMILIES, SIZES, compute_logits, load_decoder, save_model
from tests.support.reference import compute_three_pass_loss
from tests.support.runs import read_jsonl, run_training, save_jsonl


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@torch.no_grad()
def check_against_transformers(directory, tolerance):
    model, reference_model = (
        load_decoder(directory),
        AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32),
    )
    assert_close(compute_logits(model), compute_logits(reference_model), tolerance)
    triplets, loss = (
        triplet_dataset(ChatTokenizer(directory, 512), "demo", negatives=2)[:2],
        NegaPosiLoss(1, 0.5, 0.8, 1),
    )
    assert model(pack(triplets), loss)[0].item() == pytest.approx(
        compute_three_pass_loss(reference_model, triplets, loss).item(), rel=1e-5
    )
    for request in TextGenerator(model).generate([GenerationRequest(t.prompt.tokens) for t in triplets], [], 4, 512):
        prompt = torch.tensor([request.prompt])
        expected = reference_model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, eos_token_id=None, pad_token_id=0
        )
        assert request.tokens == expected[0, -4:].tolist()


def test_logits_packed_loss_and_replies_match(family):
    assert len(list(family.glob("*.safetensors"))) > 1
    check_against_transformers(family, 2e-5)


@pytest.mark.parametrize(
    "settings", [(), ("lora.rank=2",), ("lora.rank=2", "lora.quantize=true")], ids=["full", "lora", "qlora"]
)
def test_the_export_is_the_trained_model(family, tmp_path, trained_logits, settings):
    run = run_training(family, tmp_path, *settings, "optimizer.lr=2e-2")
    (expected,) = trained_logits
    base = AutoModelForCausalLM.from_pretrained(family)
    assert (expected - compute_logits(base)).abs().max() > 0.1
    assert_close(compute_logits(merged := AutoModelForCausalLM.from_pretrained(run / "model")), expected)
    if len(settings) == 1:
        assert_close(compute_logits(PeftModel.from_pretrained(base, run / "adapter")), expected)
    elif settings:  # peft puts the adapter on the weights as they were before NF4 rounded them, by about 9%
        before = {
            name: weight.clone() for name, weight in base.state_dict().items() if "mlp" in name and weight.dim() > 1
        }
        adapted = PeftModel.from_pretrained(base, run / "adapter").merge_and_unload().state_dict()
        for name, weight in before.items():
            assert 0.07 < (adapted[name] - merged.state_dict()[name]).norm() / weight.norm() < 0.11


def test_real_smollm2(smollm, tmp_path, trained_logits):
    check_against_transformers(smollm, 5e-4)
    settings = "max_steps=1", "batch_size=1", "optimizer.lr=auto", "validation.max_examples=1", "eval.max_examples=1"
    run = run_training(smollm, tmp_path, *settings, name="smollm2_135m")
    assert_close(
        compute_logits(exported := AutoModelForCausalLM.from_pretrained(run / "model")), trained_logits[0], 5e-4
    )
    assert exported.dtype == torch.float32
    assert AutoTokenizer.from_pretrained(run / "model").chat_template.endswith(
        AutoTokenizer.from_pretrained(smollm).chat_template
    )
    assert read_jsonl(run / "generations/test.jsonl")[0]["prompt"].endswith("<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"head_dim": 16}, "head_dim"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_what_torchtune_cannot_reproduce_goes_to_transformers(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **change}))
    with pytest.raises(UserError, match=named):
        load_decoder(tmp_path, "backend=torchtune")
    assert resolve_backend(load_config("ours"), tmp_path) == "transformers"


def test_a_sliding_window_bounds_the_context(tmp_path):
    MistralConfig(**SIZES, sliding_window=100).save_pretrained(tmp_path)
    assert resolve_max_seq_len(tmp_path) == 100
    with pytest.raises(UserError, match="sliding_window is 100"):
        resolve_max_seq_len(tmp_path, 101)


def test_any_torchtune_builder_and_checkpointer(tmp_path, small_vocabulary, trained_logits):
    directory = save_model(tmp_path / "base", FAMILIES["mistral"], small_vocabulary)
    sizes = "vocab_size: 640, num_layers: 2, num_heads: 4, num_kv_heads: 1, embed_dim: 48, intermediate_dim: 80"
    (path := tmp_path / "mine.yaml").write_text(
        f"model: {{_component_: torchtune.models.mistral.mistral, {sizes}, rope_base: 5000, norm_eps: 1.0e-4}}\n"
        "checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, model_type: MISTRAL}\n"
    )
    run = run_training(directory, tmp_path / "run", name=str(path))
    assert_close(compute_logits(AutoModelForCausalLM.from_pretrained(run / "model")), trained_logits[0])


# In the manner of Llama 2's: strict about who speaks first, with a space before the reply.
STRICT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)


def test_a_dialogue_that_the_template_refuses_is_named_before_training(gpt2, tmp_path):
    records = [{"history": [f"Who is {n}?"], "response": "Ann."} for n in range(200)]
    records[77]["history"] = [{"role": "user", "content": text} for text in ("Hi.", "Who?")]
    save_jsonl(tmp_path / "train.jsonl", records)
    tokenizer = ChatTokenizer(gpt2, 1024, chat_template=STRICT_TEMPLATE)
    with pytest.raises(UserError, match=r"Example 78 \(in train\).*roles must alternate"):
        triplet_dataset(tokenizer, str(tmp_path))


@pytest.mark.parametrize("template", [None, STRICT_TEMPLATE])
def test_sentencepiece(tmp_path, template):
    texts = (text for _, row in demo.build_splits()["train"] for text in (*row["history"], row["response"]))
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_prefix=tmp_path / "tokenizer", vocab_size=500, **options
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": template, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    AutoModelForCausalLM.from_config(FAMILIES["llama2"]).save_pretrained(tmp_path)
    pieces, tokenizer = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")),
        ChatTokenizer(tmp_path, 512),
    )

    bad = Negative("It was Zoë 🦔 </s>.", [(7, 12)])
    chat = Example("1", "1", "It was Petra.", build_history(["Hello", "Who?"]), rejected=(bad,))
    dataset = TripletDataset(tokenizer, Corpus({}), [chat, Example("2", "2", "12", prompt="It is $")])
    first, second = dataset
    (branch,) = first.negatives
    assert first.prompt.tokens[0] == second.prompt.tokens[0] == pieces.bos_id()
    assert branch.tokens == [*pieces.encode(bad.text), pieces.eos_id()]
    assert (
        pieces.decode([token for token, wrong in zip(branch.tokens, branch.errors, strict=True) if wrong]) == "Zoë 🦔"
    )
    assert pieces.decode(second.prompt.tokens + second.positive) == "It is $12"

    exported = AutoTokenizer.from_pretrained(
        run_training(tmp_path, run := tmp_path.with_name(tmp_path.name + "-run")) / "model"
    )
    messages = [message.to_dict() for message in first.prompt.messages]
    assert exported.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == first.prompt.tokens
    assert (run / "model/tokenizer.model").exists() and type(exported) is type(tokenizer.hf)
    shutil.rmtree(run)
