# Qwen 3's architecture under Muon, at any size: `ostro train modern size=16`.
size: 12
tokenizer: openai-community/gpt2
model:
  activation: swiglu
  positions: rope
  norm: rms
  qk_norm: true
  qkv_bias: false
  out_bias: false
  mlp_bias: false
data:
  train: {dataset: HuggingFaceFW/fineweb-edu, config: sample-100BT}
  validation_fraction: 0.0001
optim:
  schedule: linear
  final_lr_fraction: 0
