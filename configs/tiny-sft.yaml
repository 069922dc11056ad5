# A chat model trained from scratch, which initializes the other tiny- recipes. Set data.train.
out: runs/tiny-sft
objective: sft
model: {hidden_size: 64, intermediate_size: 128, num_layers: 2, num_heads: 4, tie_embeddings: true}
data: {layout: padded}
train: {batch_size: 32, steps: 250}
optimizer: {lr: 3.0e-3}
