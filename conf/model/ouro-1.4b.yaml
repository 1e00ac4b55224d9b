# Ouro 1.4B.
spec:
  family: ouro
  vocab_size: 49152
  layers: 24
  hidden_size: 2048
  mlp_size: 5632
  heads: 16
  kv_heads: 16
  head_size: 128
  max_positions: 65536
  norm_eps: 1.0e-6
  tie_embeddings: false
  rope: {theta: 1000000}
  loops: 4
