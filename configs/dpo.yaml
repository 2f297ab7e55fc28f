# DPO on whole replies. Set dataset.source, and base_model to a fine-tuned model.
extends: suppress
loss: {_component_: negaposi_recipe.group_loss.DPOLoss, posi: 0.0, nega: 0.0, kl: 0.0, beta: 0.1}
dropout: 0.0
optimizer: {lr: 2.0e-6}
