# DPO on about a thousand preference pairs. Set data.train. A full-size model needs the default
# learning rate, which is much lower.
out: runs/tiny-dpo
objective: dpo
init: runs/tiny-sft
train: {batch_size: 16, epochs: 3}
optimizer: {lr: 1.0e-3}
