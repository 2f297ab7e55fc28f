"""Builds a torchtune model from a `config.json`."""

from pathlib import Path

from torchtune.models.llama3_1._position_embeddings import Llama3ScaledRoPE
from torchtune.models.llama3_2 import llama3_2
from torchtune.models.qwen2 import qwen2
from torchtune.modules import RotaryPositionalEmbeddings, TransformerDecoder

from negaposi_recipe.models.backends import find_torchtune_obstacle, read_model_config
from negaposi_recipe.models.gpt2 import build_gpt2
from negaposi_recipe.utils.errors import UserError


def from_config(folder: Path, max_seq_len: int, dropout: float | None = None) -> TransformerDecoder:
    """The default `model` component, for the model directory `folder`. `dropout` overrides every dropout rate."""
    if obstacle := find_torchtune_obstacle(folder):
        raise UserError(f"The default model component cannot reproduce {obstacle}. Use backend=auto.")
    config = read_model_config(folder)

    def get_dropout(default: float) -> float:
        return default if dropout is None else dropout

    sizes = {
        "vocab_size": config.vocab_size,
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "embed_dim": config.hidden_size,
    }
    if config.model_type == "gpt2":
        return build_gpt2(
            **sizes,
            intermediate_dim=config.n_inner,
            max_seq_len=config.n_positions,
            norm_eps=config.layer_norm_epsilon,
            embed_dropout=get_dropout(config.embd_pdrop),
            attn_dropout=get_dropout(config.attn_pdrop),
            resid_dropout=get_dropout(config.resid_pdrop),
        )
    rope = config.rope_parameters
    # Llama 2, Llama 3 and Mistral differ only in RoPE, and this builder alone can tie the embeddings.
    model = (qwen2 if config.model_type == "qwen2" else llama3_2)(
        **sizes,
        num_kv_heads=config.num_key_value_heads,
        intermediate_dim=config.intermediate_size,
        max_seq_len=max_seq_len,
        norm_eps=config.rms_norm_eps,
        attn_dropout=get_dropout(config.attention_dropout),
        rope_base=rope["rope_theta"],
        tie_word_embeddings=config.tie_word_embeddings,
    )
    if config.model_type != "qwen2":
        shape = model.head_dim, max_seq_len, rope["rope_theta"]
        scaling = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        scaled = rope["rope_type"] == "llama3"
        positions = Llama3ScaledRoPE(*shape, *map(rope.get, scaling)) if scaled else RotaryPositionalEmbeddings(*shape)
        for layer in model.layers:
            layer.attn.pos_embeddings = positions
    return model
