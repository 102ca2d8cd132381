"""The fingerprint of a small fixed computation. It changes with the kernels, for whatever reason they do:
a library's environment variable, a driver, or a release of Ostro."""

import hashlib
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ostro.config.architecture import override, settle
from ostro.config.presets import PRESETS
from ostro.config.recipe import OptimSection, ParallelSection
from ostro.errors import RunError
from ostro.model.loss import Objective
from ostro.model.transformer import Transformer
from ostro.model.weights import initial_weights, skeleton
from ostro.ops.arithmetic import arithmetic
from ostro.ops.kernels import PLAIN, portable_kernels
from ostro.optim.adamw import AdamW
from ostro.optim.groups import settings_of
from ostro.optim.interface import Parameter
from ostro.parallel.apply import parallelize
from ostro.parallel.sums import ParameterSums
from ostro.runtime.world import World

# Frozen, since the result is compared with what earlier launches recorded.
FAMILIES = ("gpt2-small", "llama-2-7b")
SHAPE = {"layers": 1, "width": 64, "heads": 2, "kv_heads": 2, "mlp_width": 256, "vocab_size": 256, "context": 64}
OPTIMIZER = OptimSection(betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
PORTABLE = {1: "50fc18e818a70eed"}  # what each version of the portable arithmetic gives, everywhere


def arithmetic_fingerprint(device: torch.device, precision: torch.dtype) -> str:
    """Of one eager training step of two tiny models, in this process alone."""
    tokens = torch.from_numpy(np.arange(2 * 65).reshape(2, 65) * 37 % SHAPE["vocab_size"]).to(device)
    kernels = portable_kernels() if arithmetic().is_portable else PLAIN
    results = []
    for family in FAMILIES:
        config = settle(override(PRESETS[family], SHAPE))
        layout = parallelize(
            skeleton(config, precision), World(), device, ParallelSection(shard="none"), kernels=kernels
        )
        layout.load(initial_weights(config, seed=0))
        layout.run(1, partial(_loss, layout.model, tokens))
        layout.close()
        settings = settings_of(layout.specs, OPTIMIZER)
        optimizer = AdamW([Parameter(shard, settings[shard.name]) for shard in layout.shards], OPTIMIZER)
        optimizer.update(1, lr=0.01, gradient_factor=1e-8)  # or it would be only a sign
        sums = ParameterSums(layout.shards, World())
        results += [sums.gradient_norms().tolist(), sums.fingerprint()]
    found = hashlib.sha256(repr(results).encode()).hexdigest()[:16]
    version = arithmetic().version
    if version is not None and found != PORTABLE[version]:
        raise RunError(
            f"The portable arithmetic gave {found} for a fixed computation on {device}, and must give "
            f"{PORTABLE[version]} everywhere. This device is faulty, a script has patched the model, or torch "
            f"{torch.__version__} or NumPy {np.__version__} computes unlike those that were tested. Try another "
            "machine or other versions, or use runtime.arithmetic=native."
        )
    return found


def _loss(model: Transformer, tokens: Tensor, *_: object) -> Tensor:
    return model.loss(tokens[:, :-1], tokens[:, 1:], None, Objective(1.0))[0]
