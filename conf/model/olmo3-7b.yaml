# OLMo 3 7B, before its context was extended.
spec:
  family: olmo3
  vocab_size: 100278
  layers: 32
  hidden_size: 4096
  mlp_size: 11008
  heads: 32
  kv_heads: 32
  head_size: 128
  max_positions: 8192
  norm_eps: 1.0e-6
  tie_embeddings: false
  rope: {theta: 500000}
  sliding: {window: 4096, pattern: [true, true, true, false]}
