"""Overrides of the tiny recipe, each of which takes another way through the GPU path."""

from tests.support import LLAMA

GEMMA = LLAMA | {"model.preset": "gemma-2-2b", "model.attention_cap": 2, "model.logit_cap": 3, "model.window": 150}
# A feature joins every test of runs and of compiled code with one line here.
SCENARIOS = {
    "gpt2": {"model.dropout": 0.1, "model.scale_by_inverse_layer": True},
    "fp16": {"train.precision": "fp16", "train.loss_scale": 1024},
    "uncompiled": LLAMA | {"runtime.compile": False, "data.mask_documents": True, "train.precision": "fp32"},
    "fp8": LLAMA | {"train.precision": "fp8", "parallel.reduce": "exact"},
    "muon": LLAMA | {"optim.name": "muon"},
    "averaged": LLAMA | {"train.ema_decay": 0.9, "model.base_width": 16},
    "documents": LLAMA | {"data.mask_documents": True},
    "gemma": GEMMA | {"model.context": 272, "data.seq_len": 272, "train.z_loss": 1e-4},  # three tiles of keys
}
