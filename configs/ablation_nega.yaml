# The paper's ablation: L_error replaced by L_nega.
extends: baseline
loss: {nega: 1.3}
