# The architecture of Llama 3.2 1B, trained on about 20 tokens per parameter.
model:
  hidden_size: 2048
  intermediate_size: 8192
  num_layers: 16
  num_heads: 32
  num_kv_heads: 8
  rope_theta: 500000
  tie_embeddings: true
tokenizer: {vocab_size: 128256, sample_bytes: 500000000}
data: {seq_len: 2048}
train: {batch_size: 256, tokens: 25000000000}
optimizer: {lr: 6.0e-4, warmup: 2000}
