# Llama 3.1 8B Instruct with QLoRA, on one GPU. The model is gated.
extends: ours
base_model: meta-llama/Llama-3.1-8B-Instruct
lora: {rank: 16, quantize: true}
enable_activation_checkpointing: true
eval: {precision: bf16}
