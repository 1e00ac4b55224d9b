# Gemma 2 2B.
spec:
  family: gemma2
  vocab_size: 256000
  layers: 26
  hidden_size: 2304
  mlp_size: 9216
  heads: 8
  kv_heads: 4
  head_size: 256
  max_positions: 8192
  norm_eps: 1.0e-6
  tie_embeddings: true
  sliding: {window: 4096, pattern: [true, false]}
  attention_cap: 50
  logit_cap: 30
