# OLMo 2 7B.
spec:
  family: olmo2
  vocab_size: 100352
  layers: 32
  hidden_size: 4096
  mlp_size: 11008
  heads: 32
  kv_heads: 32
  head_size: 128
  max_positions: 4096
  norm_eps: 1.0e-6
  tie_embeddings: false
  rope: {theta: 500000}
