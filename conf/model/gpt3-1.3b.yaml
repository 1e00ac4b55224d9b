# The sizes of GPT-3 1.3B, with full attention in every layer.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 24
  hidden_size: 2048
  mlp_size: 8192
  heads: 16
  kv_heads: 16
  head_size: 128
  max_positions: 2048
  norm_eps: 1.0e-5
  tie_embeddings: true
