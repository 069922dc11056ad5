# A first run that needs no download: a small model on Python's language reference.
out: runs/quickstart
model: {hidden_size: 128, intermediate_size: 384, num_layers: 4, num_heads: 4, tie_embeddings: true}
tokenizer: {vocab_size: 2048}
data: {train: "sample:python", seq_len: 128}
train: {batch_size: 8, epochs: 4}
optimizer: {lr: 2.0e-3}
