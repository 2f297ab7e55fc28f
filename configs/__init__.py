"""The shipped configs. The wheel holds this folder as `negaposi_recipe.configs`."""
