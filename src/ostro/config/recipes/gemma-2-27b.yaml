# Gemma 2 27B's architecture, on 20 tokens a parameter.
extends: gemma-2-2b
model: {preset: gemma-2-27b}
data:
  train: {config: default}
train: {tokens: 545e9, batch_size: 1024}
optim: {lr: 1.5e-4}
parallel: {shard: full}
