# For compare_objectives.py: DeFacto's three .jsonl files in defacto/, with the evidence sentence as knowledge.
base_model: distilbert/distilgpt2
dataset:
  source: defacto
  column_map: {knowledge: feedback.evidence, rejected: candidate, chosen: feedback.summary}
optimizer: {lr: 1.0e-4}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 4
validation: {max_examples: null}
eval: {checkers: [nli], max_new_tokens: 48}
