# The architecture of OLMoE-1B-7B: top-8 routing over 64 experts, with 1.3B of 6.9B parameters
# active.
model:
  family: olmoe
  hidden_size: 2048
  intermediate_size: 1024
  num_layers: 16
  num_heads: 16
  num_experts: 64
  experts_per_token: 8
tokenizer: {vocab_size: 50304, sample_bytes: 500000000}
data: {seq_len: 4096}
train: {batch_size: 256, tokens: 50000000000}
optimizer: {lr: 4.0e-4, warmup: 2000}
