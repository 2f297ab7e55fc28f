# For compare_objectives.py: mined negatives, on the output of export_grounded.py in grounded/.
extends: faithful
base_model: distilbert/distilgpt2
dataset: {source: grounded, marks: false}
group_by_prefix: false
max_steps: 40
lr_scheduler: {num_warmup_steps: 4}
mining: {every_n_steps: 4, max_new_tokens: 24}
validation: {max_examples: 400}
eval: {checkers: [nli], max_examples: 800, max_new_tokens: 32}
