# suppress on Qwen3 0.6B with LoRA. Set dataset.source.
extends: suppress
base_model: Qwen/Qwen3-0.6B
lora: {rank: 16}
