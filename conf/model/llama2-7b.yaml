# Llama 2 7B.
spec:
  family: llama
  vocab_size: 32000
  layers: 32
  hidden_size: 4096
  mlp_size: 11008
  heads: 32
  kv_heads: 32
  head_size: 128
  max_positions: 4096
  norm_eps: 1.0e-5
  tie_embeddings: false
