# The sizes of GPT-3 175B, with full attention in every layer.
spec:
  family: gpt2
  vocab_size: 50257
  layers: 96
  hidden_size: 12288
  mlp_size: 49152
  heads: 96
  kv_heads: 96
  head_size: 128
  max_positions: 2048
  norm_eps: 1.0e-5
  tie_embeddings: true
