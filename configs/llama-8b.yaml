# The architecture of Llama 3 8B, trained on about 20 tokens per parameter. Its weights, gradients
# and optimizer state take 128 GB, so it needs several devices.
model:
  hidden_size: 4096
  intermediate_size: 14336
  num_layers: 32
  num_heads: 32
  num_kv_heads: 8
  rope_theta: 500000
tokenizer: {vocab_size: 128256, sample_bytes: 500000000}
data: {seq_len: 8192}
train: {batch_size: 512, tokens: 160000000000}
optimizer: {lr: 3.0e-4, warmup: 2000}
