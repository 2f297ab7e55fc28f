"""Tiny random models."""

import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, MistralConfig, Qwen2Config

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.prefix_tree import PrefixTree
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.models.backends import resolve_model_settings
from negaposi_recipe.models.loading import load_for_generation
from negaposi_recipe.models.transformers_backbone import TransformersBackbone

SIZES = {
    "vocab_size": 640,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SIZES |= {"max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 0, "rms_norm_eps": 1e-4}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 5.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 3.0,
    "rope_theta": 900.0,
}
FAMILIES = {
    "gpt2": GPT2Config(vocab_size=600, n_embd=40, n_layer=2, n_head=5, n_inner=56, layer_norm_epsilon=1e-3),
    "llama2": LlamaConfig(**SIZES),
    "llama3": LlamaConfig(
        **SIZES,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 64},
    ),
    "qwen2": Qwen2Config(**SIZES, num_key_value_heads=2, tie_word_embeddings=True, rope_theta=777.0),
    "mistral": MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=512, rope_theta=5000.0),
}


def save_model(directory, model_config, tokenizer, **options):
    """Save a random model whose biases and norm scales are also non-trivial."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(model_config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory, **options)
    tokenizer.save_pretrained(directory)
    return directory


def load_decoder(directory, *overrides):
    return load_for_generation(
        resolve_model_settings(load_config("ours", ["max_seq_len=512", *overrides]), directory),
        directory,
        torch.device("cpu"),
    )


@torch.no_grad()
def compute_logits(model, tokens=tuple(range(5, 300, 3))):
    """Return the logits of one sequence under our decoder or a transformers model."""
    if isinstance(model, TransformersBackbone) and not model.shares_prefixes:
        model = model.model
    if isinstance(model, Backbone):
        return model.compute_tree_hidden(PrefixTree([list(tokens)]).to_tensors()) @ model.lm_head_weight.T
    return model(torch.tensor([tokens])).logits[0]
