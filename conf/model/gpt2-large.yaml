# GPT-2 Large, 774M.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 36
  hidden_size: 1280
  mlp_size: 5120
  heads: 20
  kv_heads: 20
  head_size: 64
  max_positions: 1024
  norm_eps: 1.0e-5
  tie_embeddings: true
