# The paper's proposal, with entities swapped.
extends: ours
dataset: {corruption: entity}
