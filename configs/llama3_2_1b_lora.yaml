# Llama 3.2 1B Instruct with LoRA. The model is gated.
extends: ours
base_model: meta-llama/Llama-3.2-1B-Instruct
lora: {rank: 16}
