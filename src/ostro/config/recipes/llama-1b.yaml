# Llama 3.2 1B's shape, on 20 tokens a parameter. The settings are a usual start, and have not been tuned.
tokenizer: meta-llama/Llama-3.2-1B
model:
  preset: llama-3.2-1b
  vocab_size: 128256
  context: 4096
  rope_scaling: null
data:
  train: {dataset: HuggingFaceFW/fineweb-edu, config: sample-100BT}
  seq_len: 4096
  validation_fraction: 0.0001
train:
  tokens: 25e9
  batch_size: 256
optim: {lr: 4e-4, schedule: wsd, warmup_steps: 1000}
checkpoint: {every: 1000}
eval: {every: 1000}
