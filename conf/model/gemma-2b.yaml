# Gemma 2B.
spec:
  family: gemma
  vocab_size: 256000
  layers: 18
  hidden_size: 2048
  mlp_size: 16384
  heads: 8
  kv_heads: 1
  head_size: 256
  max_positions: 8192
  norm_eps: 1.0e-6
  tie_embeddings: true
