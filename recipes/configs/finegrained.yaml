# For compare_objectives.py: FineGrainedRLHF's records with a factual error (see docs/results.md), with passages cut short.
base_model: distilbert/distilgpt2
dataset:
  source: finegrained
  splits: {train: train_feedback.json, valid: train_feedback.json, test: dev_feedback.json}
  column_map:
    history: question
    knowledge: passages
    rejected: prediction 1
    error_spans: feedback.errors
    chosen: feedback.corrected-prediction
  span_label_field: error type
  span_weights: {Irrelevant: 0, Redundant: 0, Incoherent: 0}
  truncate_knowledge: true
max_seq_len: 384
batch_size: 8
max_steps: 20
optimizer: {lr: 1.0e-4}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 4
validation: {max_examples: null}
eval: {max_new_tokens: 48}
