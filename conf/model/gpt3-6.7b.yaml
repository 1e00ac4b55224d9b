# The sizes of GPT-3 6.7B, with full attention in every layer.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 32
  hidden_size: 4096
  mlp_size: 16384
  heads: 32
  kv_heads: 32
  head_size: 128
  max_positions: 2048
  norm_eps: 1.0e-5
  tie_embeddings: true
