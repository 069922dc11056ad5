# GRPO on questions with a short number as their answer. Set data.train.
out: runs/tiny-grpo
objective: grpo
init: runs/tiny-sft
grpo: {rewards: final_number, max_tokens: 4}
train: {batch_size: 8, steps: 200}
optimizer: {lr: 5.0e-4}
