# Qwen3 0.6B.
spec:
  family: qwen3
  vocab_size: 151936
  layers: 28
  hidden_size: 1024
  mlp_size: 3072
  heads: 16
  kv_heads: 8
  head_size: 128
  max_positions: 40960
  norm_eps: 1.0e-6
  tie_embeddings: true
  rope: {theta: 1000000}
