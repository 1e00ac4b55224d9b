# GPT-2 XL, 1.5B.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 48
  hidden_size: 1600
  mlp_size: 6400
  heads: 25
  kv_heads: 25
  head_size: 64
  max_positions: 1024
  norm_eps: 1.0e-5
  tie_embeddings: true
