# PPO on questions with a short number as their answer. Set data.train.
out: runs/tiny-ppo
objective: ppo
init: runs/tiny-sft
ppo: {rewards: final_number, max_tokens: 4, passes: 2}
train: {batch_size: 64, steps: 200}
optimizer: {lr: 5.0e-4}
