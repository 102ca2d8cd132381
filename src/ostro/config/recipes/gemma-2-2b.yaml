# Gemma 2 2B's architecture, on 20 tokens a parameter. The optimizer's settings are a usual start: they
# are not Google's, and have not been tuned.
tokenizer: google/gemma-2-2b
model: {preset: gemma-2-2b, vocab_size: 256000}
data:
  train: {dataset: HuggingFaceFW/fineweb-edu, config: sample-100BT}
  seq_len: 8192
  validation_fraction: 0.0001
train:
  tokens: 52e9
  batch_size: 256
optim: {lr: 3e-4, schedule: wsd, warmup_steps: 2000}
checkpoint: {every: 1000}
eval: {every: 1000}
parallel: {activation_checkpointing: all}
