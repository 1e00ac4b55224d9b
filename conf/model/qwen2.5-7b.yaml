# Qwen2.5 7B.
spec:
  family: qwen2
  vocab_size: 152064
  layers: 28
  hidden_size: 3584
  mlp_size: 18944
  heads: 28
  kv_heads: 4
  head_size: 128
  max_positions: 131072
  norm_eps: 1.0e-6
  tie_embeddings: false
  rope: {theta: 1000000}
