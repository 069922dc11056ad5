# The size of `10m`, configured to reach a given loss in fewer steps: Muon, QK-norm,
# zero-initialized output projections, and embeddings with a large initial scale and learning rate.
model: {family: qwen3, hidden_size: 256, intermediate_size: 1024, num_layers: 6, num_heads: 8}
tokenizer: {vocab_size: 8192}
data: {seq_len: 512}
train:
  batch_size: 64
  epochs: 1
  initial: {embedding_std: 1.0, zero_outputs: true}
optimizer: {name: muon, lr: 6.0e-3, lr_scale: {embedding: 30}, schedule: wsd, decay: 0.6}
