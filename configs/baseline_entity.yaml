# The paper's baseline, with entities swapped.
extends: baseline
dataset: {corruption: entity}
