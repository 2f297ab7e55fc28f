# The paper's proposal, with phrases swapped.
extends: ours
dataset: {corruption: span}
