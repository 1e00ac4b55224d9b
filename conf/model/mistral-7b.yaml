# Mistral 7B v0.1.
spec:
  family: mistral
  vocab_size: 32000
  layers: 32
  hidden_size: 4096
  mlp_size: 14336
  heads: 32
  kv_heads: 8
  head_size: 128
  max_positions: 32768
  norm_eps: 1.0e-5
  tie_embeddings: false
  sliding: {window: 4096}
