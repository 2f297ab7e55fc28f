# SmolLM2 135M Instruct with LoRA: small enough for a CPU.
extends: ours
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 8}
