# The paper's ablation: L_error replaced by L_posi.
extends: baseline
loss: {posi: 1.8}
