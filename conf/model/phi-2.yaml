# Phi-2.
spec:
  family: phi
  vocab_size: 51200
  layers: 32
  hidden_size: 2560
  mlp_size: 10240
  heads: 32
  kv_heads: 32
  head_size: 80
  max_positions: 2048
  norm_eps: 1.0e-5
  tie_embeddings: false
  rope: {fraction: 0.4}
