# Llama 3.1 8B Instruct, every weight, sharded: use --nproc_per_node 8. The model is gated.
extends: ours
base_model: meta-llama/Llama-3.1-8B-Instruct
parallel: fsdp
batch_size: 2
optimizer: {lr: 1.0e-5}
enable_activation_checkpointing: true
save_every_n_steps: 1000
eval: {precision: bf16}
