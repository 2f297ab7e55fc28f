# The paper's loss on the pairs of demo_suppress, to show that it teaches their errors.
extends: demo_suppress
loss: {_component_: negaposi_recipe.loss.NegaPosiLoss, nega: 0.5, error: 0.8, kept: 1.0}
teach_rejected: true
eval: {base_model: false}
