# For your own bad replies: makes their errors less likely. Set dataset.source.
loss: {_component_: negaposi_recipe.group_loss.DivergenceContrastLoss}
validation: {at_start: true}
eval: {base_model: true}
