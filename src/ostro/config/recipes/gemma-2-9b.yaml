# Gemma 2 9B's architecture, on 20 tokens a parameter.
extends: gemma-2-2b
model: {preset: gemma-2-9b}
data:
  train: {config: sample-350BT}
train: {tokens: 185e9, batch_size: 512}
optim: {lr: 2e-4}
