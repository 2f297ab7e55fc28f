"""Fine-tune a language model on good replies and on the wrong tokens of bad ones."""

from negaposi_recipe.version import VERSION
lazy from negaposi_recipe.api import train
lazy from negaposi_recipe.group_loss import DivergenceContrastLoss
lazy from negaposi_recipe.integrations.transformers_trainer import NegaPosiTrainer
lazy from negaposi_recipe.loss import NegaPosiLoss

__all__ = ["DivergenceContrastLoss", "NegaPosiLoss", "NegaPosiTrainer", "train"]
__version__ = VERSION
