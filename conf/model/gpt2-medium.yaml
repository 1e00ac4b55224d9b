# GPT-2 Medium, 355M.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 24
  hidden_size: 1024
  mlp_size: 4096
  heads: 16
  kv_heads: 16
  head_size: 64
  max_positions: 1024
  norm_eps: 1.0e-5
  tie_embeddings: true
