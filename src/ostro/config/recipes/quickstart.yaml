# The modern recipe at size 2, on the source of Python's standard library: a minute or two on 2 cores.
extends: modern
size: 2
tokenizer:
  train: {vocab_size: 4096}
data:
  train: builtin:python-stdlib
  validation_fraction: 0.02
train: {steps: 500}
checkpoint: {every: 250}
probes: {every: 25}
eval:
  every: 100
  max_tokens: 32768
  sample_tokens: 96
