# The size of `124m`, with Muon, QK-norm and zero-initialized output projections. The embedding
# matrix is tied to the LM head, so it keeps the default initial scale and learning rate.
model: {family: qwen3, hidden_size: 768, intermediate_size: 2048, num_layers: 12, num_heads: 12, tie_embeddings: true}
tokenizer: {vocab_size: 50304, sample_bytes: 200000000}
data: {seq_len: 1024}
train:
  batch_size: 256
  tokens: 2500000000
  initial: {zero_outputs: true}
optimizer: {name: muon, lr: 3.0e-3, schedule: wsd, decay: 0.6}
