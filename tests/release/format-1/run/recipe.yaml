# The resolved recipe. Training from it, into another run_dir, repeats this run.
run_dir: /tmp/example/begun/run
fork: null
seed: 0
tokenizer:
  path: null
  train:
    vocab_size: 300
    max_characters: 200000000
  eos: null
  bos: null
model:
  vocab_size: 300
  context: 16
  layers: 1
  width: 8
  heads: 2
  kv_heads: 2
  head_size: 4
  mlp_width: 32
  activation: gelu_tanh
  positions: learned
  rope_base: 10000.0
  rope_fraction: 1.0
  rope_scaling: null
  norm: layer
  norm_eps: 1e-05
  post_norms: false
  qk_norm: false
  parallel_residual: false
  qkv_bias: true
  out_bias: true
  mlp_bias: true
  tie_embeddings: true
  scale_embeddings: false
  query_scalar: 4
  scale_by_inverse_layer: false
  attention_cap: null
  logit_cap: null
  window: null
  window_layers: all
  dropout: 0.0
  attention_dropout: null
  embedding_dropout: null
  init_std: 0.02
  preset: null
  from: null
data:
  train:
  - path: /tmp/example/first.jsonl
    dataset: null
    config: null
    split: null
    name: null
    weight: null
    format: null
    field: null
    split_by: file
    quoted: null
    encoding: null
    on_error: stop
  validation: []
  validation_fraction: 0.05
  seq_len: 16
  mask_documents: false
train:
  steps: 6
  tokens: null
  flops: null
  batch_size: 6
  batch_ramp: null
  micro_batch_size: 2
  precision: fp32
  loss_scale: 65536.0
  loss_scale_growth_steps: 2000
  z_loss: 0.0
optim:
  name: adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1e-08
  muon_momentum: 0.95
  muon_rms: 0.2
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 2
  decay_steps: auto
  final_lr_fraction: 0.1
checkpoint:
  every: 3
  every_minutes: null
  keep: 3
  permanent: 0
  permanent_weights_only: false
eval:
  every: 2
  max_tokens: 256
  tasks: []
  sample_tokens: 4
  sample_prompt: ''
probes:
  every: 0
  validation_every: 0
  micro_batches: 1
  activations:
    blocks.*.mlp.activation:
    - histogram
    - units
    blocks.*:
    - moments
    - range
    blocks.*.attention.attend:
    - moments
  gradients:
    blocks.*:
    - moments
    - range
  parameters:
    '**':
    - moments
  plugins: []
trackers:
  tensorboard: false
  wandb: null
  report: false
guard:
  enabled: true
  history: 64
  sigmas: 8.0
  loss_margin: 1.0
  norm_factor: 10.0
  patience: 5
  lookback: 5
  anchor_every: 500
  lr_factor: 1.0
  max_rollbacks: 3
  skip_steps: []
parallel:
  shard: auto
  reduce: ordered
  replicas: 1
  offload: false
  activation_checkpointing: none
  tensor: 1
  pipeline: 1
runtime:
  device: cpu
  threads: 1
  compile: false
  time_limit_minutes: null
