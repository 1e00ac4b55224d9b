# Two layers, run three times.
spec:
  family: ouro
  layers: 2
  hidden_size: 128
  mlp_size: 448
  heads: 4
  kv_heads: 4
  head_size: 32
  loops: 3
