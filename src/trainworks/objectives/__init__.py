"""What the loop optimizes: language modelling, DPO and GRPO."""
