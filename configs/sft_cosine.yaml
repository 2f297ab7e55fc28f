# A control for faithful: plain fine-tuning with its learning rate and schedule.
extends: faithful
mining: {samples: 0}
loss: {nega: 0.0}
