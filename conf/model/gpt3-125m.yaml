# The sizes of GPT-3 125M, with full attention in every layer.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 12
  hidden_size: 768
  mlp_size: 3072
  heads: 12
  kv_heads: 12
  head_size: 64
  max_positions: 2048
  norm_eps: 1.0e-5
  tie_embeddings: true
