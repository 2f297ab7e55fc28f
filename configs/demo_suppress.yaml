# suppress with distilgpt2 on bundled, model-written pairs.
extends: suppress
base_model: distilbert/distilgpt2
dataset: {source: demo_pairs}
optimizer: {lr: 1.0e-4}
validation: {every_n_steps: 6}
eval: {max_new_tokens: 32}
