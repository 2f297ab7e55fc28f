# The paper's baseline, and its ablation without L_error.
extends: ours
loss: {error: 0.0}
