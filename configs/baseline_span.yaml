# The paper's baseline, with phrases swapped.
extends: baseline
dataset: {corruption: span}
