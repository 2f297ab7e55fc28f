# Every key, with its default. Each other config states only how it differs.

base_model: openai-community/gpt2 # a Hub id or a directory
backend: auto # auto is torchtune where that is exact
chat_template: null # a Jinja file or another model's id, in place of the base model's template
output_dir: null # null is runs/NAME, for the config NAME
seed: 0 # of the data order, corruptions, dropout, adapters and mining

dataset:
  _component_: negaposi_recipe.data.triplets.triplet_dataset # builds the training dataset
  source: opendialkg # opendialkg, demo, demo_pairs, a file, a directory, or a Hugging Face dataset
  corruption: sentence # sentence, entity, span, null, or the dotted name of your own
  negatives: 1 # corruptions of each reply
  history_turns: auto # auto is 3 for OpenDialKG, otherwise all that fit
  split_seed: null # divides a single file; null is seed. Fix it to compare runs with different seeds.
  column_map: null # {record field: your column}; a.b selects a nested value, and null ignores the field
  subset: null # the configuration of a Hugging Face dataset, or the sheet of a workbook
  splits: null # {train: its split or file, ...}; a split with the same name as train is held out of it
  span_label_field: null # the field of a span object that holds its type
  span_weights: null # {type: weight}; 0 drops the span, and an unlisted type has 1
  prompt_format: auto # auto is raw for a string prompt that has its own separator
  rejected_format: auto # whether a JSON list in a rejected cell is one reply or several
  marks: auto # whether [[ ]] marks errors
  encoding: utf-8 # of a text file without a byte-order mark
  on_invalid: error # what an invalid record causes; skip lists each one
  truncate_knowledge: false # cut long knowledge to fit max_seq_len, instead of skipping the example
data_version: auto # the rules that turn records into tokens and splits; a resumed run keeps its own
max_seq_len: auto # of a prompt plus its reply; auto is the model's context, up to 4096 tokens

mining: # negatives from the model's own replies
  samples: 0 # replies drawn for each example that has knowledge; 0 mines none
  every_n_steps: 25 # the model answers the examples of this many coming steps at once
  temperature: 1.0 # 0 is greedy
  max_new_tokens: 40 # the length limit of a mined reply
  checker: entities # marks the errors: entities, nli, a classifier's directory or Hub id, or the dotted name of your own

loss:
  _component_: negaposi_recipe.loss.NegaPosiLoss # the objective
  posi: 1.0 # the weight of the likelihood of good replies
  nega: 0.5 # the weight of the unlikelihood of error tokens
  error: 0.0 # the weight of the likelihood of error tokens: the decoy term
  kept: 0.0 # within nega, the weight of the likelihood of a bad reply's unmarked tokens
  kl: auto # the weight of KL to the base model on unmarked tokens; auto is 0 unless most records have no good reply
teach_rejected: false # allow the decoy term on rejected replies, yours or mined

epochs: 1 # passes over the training split
max_steps: null # if set, the length of the run, whatever epochs is
batch_size: 16 # per process
gradient_accumulation_steps: 1 # batches per optimizer step
group_by_prefix: auto # batch a conversation's turns, and a prompt's replies, together; auto is false for OpenDialKG only
optimizer:
  _component_: torch.optim.AdamW # the optimizer
  lr: auto # auto is 3e-5, or 3e-4 with LoRA
lr_scheduler: null # a component; null keeps the learning rate constant
clip_grad_norm: 1.0 # the limit of the gradient norm; null does not clip
dropout: null # null is the model's own

lora:
  rank: null # null trains every weight
  alpha: null # null is twice the rank
  quantize: false # QLoRA
  train_stop_token: auto # also train the end-of-turn embedding; auto does if it looks untrained

device: auto # a torch device; auto is CUDA, then MPS, then the CPU
precision: auto # of training; auto is bf16 autocast where the hardware has it, otherwise fp32
parallel: ddp # how several processes divide the work
tokens_per_pass: 4096 # bounds memory: a larger batch is split into microbatches, for the same update
enable_activation_checkpointing: false # recompute each block in the backward pass, to save memory
cuda_graphs: auto # replay steps as CUDA graphs; auto does where it can
compile: auto # torch.compile on the blocks; auto uses it on CUDA if the run is long enough to repay it
dataloader_workers: auto # processes that build batches ahead; auto uses them on CUDA

save_every_n_steps: null # null saves every five minutes
keep_checkpoints: 2 # how many are kept during training
metric_logger: null # a torchtune logger, beside log.jsonl

validation:
  every_n_steps: 200 # steps between validations; the last step is validated too
  max_examples: 256 # null uses the whole validation split
  at_start: false # also validate before the first step
  patience: null # stop after this many validations with no new lowest loss
  keep_best: false # export the weights that had the lowest validation loss

eval:
  splits: test # the splits to score; use valid while you are choosing settings
  max_examples: null # per split; 0 scores nothing
  max_new_tokens: 64 # the length limit of a generated reply
  precision: fp32 # of generation and mining
  base_model: false # also score the model as it was before training
  checkers: [] # report the share of replies that each of these flags; see mining.checker
spacy_model: en_core_web_sm # a name or a directory
wordnet: null # a directory or NLTK's zip; null finds or fetches it

model:
  _component_: negaposi_recipe.models.families.from_config # builds the model on the torchtune backend
checkpointer:
  _component_: negaposi_recipe.models.checkpointer.Checkpointer # reads and writes that model's weights
