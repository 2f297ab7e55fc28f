# A control: plain fine-tuning on the good replies.
loss: {nega: 0.0}
