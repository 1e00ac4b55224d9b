# 0.16M parameters besides the embedding: just enough to add two-digit numbers.
spec:
  layers: 3
  hidden_size: 64
  mlp_size: 192
  heads: 4
  kv_heads: 4
  head_size: 16
