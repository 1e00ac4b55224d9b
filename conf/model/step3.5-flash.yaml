# Step 3.5 Flash, without its multi-token heads and the clamps on its last two layers.
spec:
  family: step3p5
  vocab_size: 128896
  layers: 45
  hidden_size: 4096
  mlp_size: 11264
  heads: 64
  kv_heads: 8
  head_size: 128
  max_positions: 262144
  norm_eps: 1.0e-5
  tie_embeddings: false
  rope:
    theta: 5000000
    fraction: 0.5
    scaling: llama3
    factor: 2
    original_positions: 131072
    low_freq_factor: 1
    high_freq_factor: 32
  sliding:
    window: 512
    pattern: [false, true, true, true]
    heads: 96
    rope: {theta: 10000}
  moe:
    experts: 288
    top_k: 8
    size: 1280
    shared_size: 1280
    router: sigmoid
    bias: true
    scale: 3
    dense_layers: [0, 1, 2]
