# A Llama of GPT-2's size, trained on about 20 tokens per parameter.
model: {hidden_size: 768, intermediate_size: 2048, num_layers: 12, num_heads: 12, tie_embeddings: true}
tokenizer: {vocab_size: 50304, sample_bytes: 200000000}
data: {seq_len: 1024}
train: {batch_size: 256, tokens: 2500000000}
optimizer: {lr: 1.0e-3}
