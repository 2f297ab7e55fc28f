# suppress on SmolLM2 135M Instruct with LoRA: small enough for a CPU. Set dataset.source.
extends: suppress
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 8}
