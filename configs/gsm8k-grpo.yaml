# GRPO on GSM8K's `question` and `answer`, for a GPU. Set data.train and data.eval to its two splits.
out: runs/gsm8k-grpo
objective: grpo
init: Qwen/Qwen2.5-0.5B-Instruct
grpo: {rewards: final_number, max_tokens: 400, minibatches: 2}
train: {batch_size: 32, epochs: 2, log_every: 1, eval_every: 50}
optimizer: {lr: 2.0e-6, schedule: constant, warmup: 10}
checkpoint: {every: 50}
