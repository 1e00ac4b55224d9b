# Qwen3 30B-A3B.
spec:
  family: qwen3_moe
  vocab_size: 151936
  layers: 48
  hidden_size: 2048
  mlp_size: 6144
  heads: 32
  kv_heads: 4
  head_size: 128
  max_positions: 40960
  norm_eps: 1.0e-6
  tie_embeddings: false
  rope: {theta: 1000000}
  moe: {experts: 128, top_k: 8, size: 768}
