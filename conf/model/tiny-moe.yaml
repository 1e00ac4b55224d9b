# The tiny preset with 8 experts, of which a token uses 2.
spec:
  family: qwen3_moe
  layers: 4
  hidden_size: 128
  mlp_size: 448
  heads: 4
  kv_heads: 2
  head_size: 32
  moe: {experts: 8, top_k: 2, size: 128}
