# @package _global_
# All seven stages on a task that Trainworks makes up itself: two-digit addition.
defaults:
  - override /model: demo

pipeline: [pretrain, sft, dpo, grpo, eval]
precision: fp32

launcher:
  max_jobs: 2

tokenizer:
  vocab_size: 288

pretrain:
  data: demo:text
  max_length: 128
  steps: 900
  batch_size: 8
  validation: {fraction: 0.02}
  validate_every: 300
  optimizer: {lr: 3.0e-3, weight_decay: 0.1}

sft:
  data: demo:chats
  max_length: 96
  steps: 400
  batch_size: 24
  optimizer: {lr: 2.0e-3, weight_decay: 0.1}

dpo:
  data: demo:pairs
  max_length: 96
  steps: 30
  batch_size: 16
  # Pushed much harder, DPO lowers the chosen answers' likelihood too, and accuracy falls.
  beta: 2.0
  optimizer: {lr: 1.0e-5}

grpo:
  data: demo:questions
  max_length: 96
  steps: 60
  batch_size: 8
  group_size: 8
  max_new_tokens: 28
  optimizer: {lr: 1.0e-4}

eval:
  data: demo:test_questions
  pairs: demo:test_pairs
  max_length: 96
  max_new_tokens: 28
  samples: 4
  batch_size: 100
