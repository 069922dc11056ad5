# 1.2B parameters in three very wide layers, trained for one epoch.
model: {hidden_size: 4096, intermediate_size: 16384, num_layers: 3, num_heads: 32}
tokenizer: {vocab_size: 57000, sample_bytes: 200000000}
data: {seq_len: 2048}
train: {batch_size: 32, micro_batch_size: 4, epochs: 1, remat: full}
optimizer: {lr: 1.0e-3, weight_decay: 1.0e-5, warmup: 0.03}
