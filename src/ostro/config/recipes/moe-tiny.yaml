# `quickstart` with 8 experts in each layer, of which a token takes 2: nearly the same FLOPs, and a Qwen3-MoE.
extends: quickstart
model:
  experts: 8
  experts_per_token: 2
  expert_width: 168
