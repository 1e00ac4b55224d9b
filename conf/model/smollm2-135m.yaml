# SmolLM2 135M.
spec:
  family: llama
  vocab_size: 49152
  layers: 30
  hidden_size: 576
  mlp_size: 1536
  heads: 9
  kv_heads: 3
  head_size: 64
  max_positions: 8192
  norm_eps: 1.0e-5
  tie_embeddings: true
  rope: {theta: 100000}
