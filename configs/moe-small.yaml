# A mixture of experts for a CPU: top-2 routing over 8 experts, with 0.7M of 1.6M parameters active.
model:
  family: qwen3_moe
  hidden_size: 128
  intermediate_size: 192
  num_layers: 2
  num_heads: 4
  num_experts: 8
  experts_per_token: 2
  tie_embeddings: true
tokenizer: {vocab_size: 2048}
data: {seq_len: 128}
train: {batch_size: 16, epochs: 1}
optimizer: {lr: 3.0e-3}
