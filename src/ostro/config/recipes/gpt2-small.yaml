# GPT-2 small as Stanford's CRFM trained it. Attention scores are always computed in fp32, which is the
# second of its two stability flags.
tokenizer: openai-community/gpt2
model:
  preset: gpt2-small
  vocab_size: 50257
  scale_by_inverse_layer: true
  dropout: 0.1
data:
  train: {dataset: Skylion007/openwebtext}
  seq_len: 1024
  validation_fraction: 0.0005
train:
  steps: 400000
  batch_size: 512
optim:
  lr: 6e-4
  betas: [0.9, 0.999]
  weight_decay: 0.1
  clip_norm: 1.0
  warmup_steps: 4000
  schedule: linear
  final_lr_fraction: 0
checkpoint:
  every: &dense-then-sparse [[10, 100], [50, 2000], [100, 20000], [1000, 400000]]
  permanent: *dense-then-sparse
eval:
  every: 1000
  tasks: [wikitext-103, lambada]
