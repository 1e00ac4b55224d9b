# 0.9M parameters besides the embedding: trains in minutes on a laptop.
spec:
  family: llama
  layers: 4
  hidden_size: 128
  mlp_size: 448
  heads: 4
  kv_heads: 2
  head_size: 32
