# Qwen3 8B.
spec:
  family: qwen3
  vocab_size: 151936
  layers: 36
  hidden_size: 4096
  mlp_size: 12288
  heads: 32
  kv_heads: 8
  head_size: 128
  max_positions: 40960
  norm_eps: 1.0e-6
  tie_embeddings: false
  rope: {theta: 1000000}
