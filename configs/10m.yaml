# 10M parameters.
model: {hidden_size: 256, intermediate_size: 1024, num_layers: 6, num_heads: 8}
tokenizer: {vocab_size: 8192}
data: {seq_len: 512}
train: {batch_size: 64, steps: 100000}
optimizer: {lr: 3.0e-4, warmup: 1000, schedule: linear, betas: [0.9, 0.95], weight_decay: 0.1}
