# The paper's proposal: all three terms, with sentences swapped.
loss: {posi: 1.0, nega: 0.5, error: 0.8, kept: 1.0}
