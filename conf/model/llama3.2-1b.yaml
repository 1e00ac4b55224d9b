# Llama 3.2 1B.
spec:
  family: llama
  vocab_size: 128256
  layers: 16
  hidden_size: 2048
  mlp_size: 8192
  heads: 32
  kv_heads: 8
  head_size: 64
  max_positions: 131072
  norm_eps: 1.0e-5
  tie_embeddings: true
  rope:
    theta: 500000
    scaling: llama3
    factor: 32
    original_positions: 8192
    low_freq_factor: 1
    high_freq_factor: 4
