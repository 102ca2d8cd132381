# A small Llama under AdamW, on the source of Python's standard library: a few minutes on 2 cores.
tokenizer:
  train: {vocab_size: 4096}
model:
  preset: llama-2-7b
  layers: 4
  width: 128
  heads: 4
  context: 256
  tie_embeddings: true
data:
  train: builtin:python-stdlib
  seq_len: 256
  validation_fraction: 0.02
train:
  steps: 700
  batch_size: 8
optim:
  lr: 3e-3
  schedule: wsd
checkpoint: {every: 250}
probes: {every: 25}
eval:
  every: 100
  max_tokens: 32768
  sample_prompt: "def"
  sample_tokens: 96
