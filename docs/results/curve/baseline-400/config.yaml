base_model: distilbert/distilgpt2
backend: torchtune
chat_template: null
output_dir: runs/curve/baseline
seed: 0
dataset:
  _component_: negaposi_recipe.data.triplets.triplet_dataset
  source: earl-data.7z
  corruption: sentence
  negatives: 1
  history_turns: auto
  split_seed: 0
  column_map: null
  subset: null
  splits: null
  span_label_field: null
  span_weights: null
  prompt_format: auto
  rejected_format: auto
  marks: auto
  encoding: utf-8
  on_invalid: error
  truncate_knowledge: false
data_version: 2
max_seq_len: 1024
mining:
  samples: 0
  every_n_steps: 25
  temperature: 1.0
  max_new_tokens: 40
  checker: entities
loss:
  _component_: negaposi_recipe.loss.NegaPosiLoss
  posi: 1.0
  nega: 0.5
  error: 0.0
  kept: 1.0
  kl: 0.0
teach_rejected: false
epochs: 1
max_steps: 400
batch_size: 16
gradient_accumulation_steps: 1
group_by_prefix: false
optimizer:
  _component_: torch.optim.AdamW
  lr: 3.0e-05
lr_scheduler: null
clip_grad_norm: 1.0
dropout: null
lora:
  rank: null
  alpha: null
  quantize: false
  train_stop_token: auto
device: auto
precision: fp32
parallel: ddp
tokens_per_pass: 4096
enable_activation_checkpointing: false
cuda_graphs: auto
compile: auto
dataloader_workers: auto
save_every_n_steps: null
keep_checkpoints: 2
metric_logger: null
validation:
  every_n_steps: 200
  max_examples: 256
  at_start: false
  patience: null
  keep_best: false
eval:
  splits: valid
  max_examples: 800
  max_new_tokens: 64
  precision: fp32
  base_model: false
  checkers: []
spacy_model: en_core_web_sm
wordnet: null
model:
  _component_: negaposi_recipe.models.families.from_config
checkpointer:
  _component_: negaposi_recipe.models.checkpointer.Checkpointer
