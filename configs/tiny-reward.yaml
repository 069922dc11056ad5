# A reward model on a thousand pairs. Set data.train. A model of real size wants the default rate, which is far lower.
out: runs/tiny-reward
objective: reward
init: runs/tiny-sft
train: {batch_size: 16, epochs: 3}
optimizer: {lr: 1.0e-3}
