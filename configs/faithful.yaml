# For data with knowledge: suppresses the names that the model itself makes up.
dataset: {corruption: null}
mining: {samples: 2, temperature: 0.7}
loss: {nega: 20.0}
optimizer: {lr: 2.0e-4}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 10
