"""The frozen model from before training, which KL and DPO terms compare with."""

from contextlib import ExitStack

import torch

from negaposi_recipe.batch import PackedBatch
from negaposi_recipe.models.backbone import Backbone
from negaposi_recipe.ops.head import Head
from negaposi_recipe.utils.attributes import replace_attribute


@torch.no_grad()
def compute_reference_head(model: Backbone, batch: PackedBatch) -> Head:
    """Return the head of `model` without dropout and without its adapters, if it has any."""
    with ExitStack() as stack:
        stack.callback(model.train, next(model.children()).training)  # a `Trainer` sets only its own model's mode
        for module in model.eval().modules():
            for switch in "disabled", "_disable_adapters":  # torchtune's and peft's
                if switch in vars(module):
                    stack.enter_context(replace_attribute(module, switch, True))
        return model(batch, None)
