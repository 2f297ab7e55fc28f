# The paper's method with distilgpt2 on bundled, model-written dialogues: a few minutes on a CPU.
extends: ours
base_model: distilbert/distilgpt2
dataset: {source: demo, corruption: entity}
epochs: 2
optimizer: {lr: 1.0e-4}
validation: {every_n_steps: 10, at_start: true}
eval: {base_model: true, max_new_tokens: 32}
