# Qwen2.5 0.5B Instruct, every weight.
extends: ours
base_model: Qwen/Qwen2.5-0.5B-Instruct
optimizer: {lr: 1.0e-5}
