# OLMoE-1B-7B's architecture and routing losses, on FineWeb-Edu. The other settings are a usual start, and untuned.
tokenizer: allenai/OLMoE-1B-7B-0924
model:
  preset: olmoe-1b-7b
  vocab_size: 50304
  balance_weight: 0.01
  router_z_loss: 0.001
data:
  train: {dataset: HuggingFaceFW/fineweb-edu, config: sample-100BT}
  seq_len: 4096
  validation_fraction: 0.0001
train:
  tokens: 100e9
  batch_size: 1024
optim: {lr: 4e-4, final_lr_fraction: 0.1, warmup_steps: 2500}
checkpoint: {every: 1000}
eval: {every: 1000}
