# The resolved recipe. Training from it, into another run_dir, repeats this run.
run_dir: /tmp/pytest-of-root/pytest-18/popen-gw0/test_a_mirror_that_cannot_work1/run
fork: null
seed: 0
plugins: []
callbacks: []
tokenizer:
  path: /tmp/pytest-of-root/pytest-18/popen-gw0/tokenizer0
  train: null
  eos: null
  bos: null
  add_tokens: []
  chat_template: null
model:
  vocab_size: 301
  context: 16
  layers: 2
  width: 16
  heads: 2
  kv_heads: 2
  head_size: 8
  mlp_width: 64
  activation: gelu_tanh
  experts: 0
  experts_per_token: 2
  expert_width: 0
  dense_layers: 0
  shared_expert_width: 0
  shared_expert_gate: false
  router: softmax
  router_renormalise: true
  router_z_loss: 0.0
  balance: loss
  balance_weight: 0.01
  balance_rate: 0.001
  positions: learned
  rope_base: 10000.0
  rope_fraction: 1.0
  rope_scaling: null
  rope_local_base: null
  rope_layers: all
  norm: layer
  norm_eps: 1e-05
  pre_norms: true
  post_norms: false
  qk_norm: false
  parallel_residual: false
  qkv_bias: true
  out_bias: true
  mlp_bias: true
  tie_embeddings: true
  scale_embeddings: false
  embedding_multiplier: 1.0
  residual_multiplier: 1.0
  logit_divisor: 1.0
  attention_multiplier: null
  query_scalar: 8
  scale_by_inverse_layer: false
  attention_cap: null
  logit_cap: null
  window: null
  window_layers: all
  dropout: 0.0
  attention_dropout: null
  embedding_dropout: null
  init_std: 0.02
  base_width: null
  base_head_size: null
  mlp: null
  attention: null
  block: null
  implementation: ostro
  config: null
  counts: null
  preset: null
  from: null
data:
  train:
  - path: /tmp/pytest-of-root/pytest-18/popen-gw0/corpus0/train.jsonl
    dataset: null
    config: null
    split: null
    revision: null
    name: null
    weight: null
    format: null
    dtype: null
    field: null
    chat: null
    prompt: null
    completion: null
    template_options: null
    special_tokens: null
    split_by: file
    quoted: null
    encoding: null
    on_error: stop
  validation:
  - path: /tmp/pytest-of-root/pytest-18/popen-gw0/corpus0/validation.jsonl
    dataset: null
    config: null
    split: null
    revision: null
    name: null
    weight: null
    format: null
    dtype: null
    field: null
    chat: null
    prompt: null
    completion: null
    template_options: null
    special_tokens: null
    split_by: file
    quoted: null
    encoding: null
    on_error: stop
  validation_fraction: 0.01
  seq_len: 16
  mask_documents: false
  pack: null
  chat_date: null
  exclude: []
  seed: null
train:
  steps: 6
  tokens: null
  flops: null
  batch_size: 10
  batch_ramp: null
  micro_batch_size: 2
  precision: fp32
  loss_scale: 65536.0
  loss_scale_growth_steps: 2000
  z_loss: 0.0
  loss: null
  ema_decay: null
optim:
  name: adamw
  options: {}
  groups: []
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
  warmup_from: 0
  decay_steps: auto
  final_lr_fraction: 0.1
checkpoint:
  every: 500
  every_minutes: 30.0
  keep: 3
  permanent: 0
  permanent_weights_only: false
  mirror: file://me:secret@/a
eval:
  every: 500
  max_tokens: 512
  tasks: []
  sample_tokens: 4
  sample_prompt: ''
probes:
  every: 200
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
  noise_scale: false
  noise_scale_parts: 8
  plugins: []
trackers:
  tensorboard: false
  wandb: null
  report: false
  custom: []
guard:
  enabled: true
  history: 64
  sigmas: 8.0
  loss_margin: 1.0
  norm_factor: 10.0
  patience: 5
  lookback: 5
  anchor_every: 500
  lr_factor: auto
  stall_margin: 0.5
  max_rollbacks: 3
  crosscheck_every: 200
  skip_steps: []
parallel:
  shard: auto
  reduce: ordered
  replicas: 1
  offload: false
  activation_checkpointing: none
  tensor: 1
  pipeline: 1
  expert: 1
  context: 1
runtime:
  device: cpu
  threads: 1
  compile: false
  kernels:
    attention: sdpa
    linear: reference
    cross_entropy: chunked
    grouped_matmul: loop
    gradient_sum: reference
    update: fused
  arithmetic: native
  time_limit_minutes: null
  stall_minutes: auto
