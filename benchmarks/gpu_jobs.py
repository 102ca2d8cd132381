"""The measurements of `benchmarks.gpu`. Each takes and returns JSON, and runs in a process of its own."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import WARM_UP, matrix_product_peak
from benchmarks.peers import transformers_config
from ostro.config.loader import load_recipe
from ostro.config.recipe import settled
from ostro.model.loss import PAD_TO
from ostro.model.weights import initial_weights
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import ATTENTION_KERNELS, repeatable
from ostro.runtime.devices import DTYPES, on_device
from ostro.runtime.world import World
from ostro.setup.opening import opened
from ostro.train.process import open_trainer
from ostro.train.trainer import Trainer

GPU = torch.device("cuda", 0)


@contextmanager
def trainer_for(recipe: str, overrides: list[str]) -> Iterator[Trainer]:
    """As `ostro train` makes it on a GPU, but with no checkpoints to wait for."""
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(folder)
        loaded = load_recipe(recipe, [*overrides, f"run_dir={folder}", "runtime.device=cuda"])
        with run.claimed(), opened(run, loaded), open_trainer(run.recipe, run.batches(), World()) as trainer:
            trainer.begin(initial_weights(run.recipe.model.architecture, run.recipe.seed))
            yield trainer


@contextmanager
def without_determinism() -> Iterator[None]:
    """Within `repeatable`: any kernel may be used, and cuDNN's attention comes first."""
    torch.use_deterministic_algorithms(False)
    try:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *ATTENTION_KERNELS], set_priority=True):
            yield
    finally:
        torch.use_deterministic_algorithms(True)


def device(timed: bool) -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {}
    peak = matrix_product_peak("cuda") if timed else None
    return {"name": torch.cuda.get_device_name(), "torch": str(torch.__version__), "peak": peak}


def steps_with_and_without_determinism(recipe: str, overrides: list[str], rounds: int) -> dict[str, Any]:
    """The two take turns on one model, so that both meet the same clock speed."""
    with trainer_for(recipe, overrides) as trainer:
        records = []
        for _ in range(WARM_UP + rounds):
            records.append(trainer.step())
            with without_determinism():
                records.append(trainer.step())
        if skipped := [record.step for record in records if record.skipped]:
            raise RuntimeError(f"Steps {skipped} made no update, so their times would flatter.")
        speeds = [record.tokens_per_second for record in records[2 * WARM_UP :]]
        return {
            "losses": [record.loss for record in records],
            "speed": median(speeds[0::2]),
            "free_speed": median(speeds[1::2]),
            "micro_batch_size": trainer.recipe.train.micro_batch_size,
        }


def transformers_loop(folder: str, steps: int) -> dict[str, Any]:
    """A run's GPT-2, batches, dropout and precision in transformers, compiled whole, with fused AdamW.

    It is spared determinism and the time to read its data, and its vocabulary is padded as Ostro's is.
    """
    from transformers import AutoModelForCausalLM

    run = RunFolder(folder)
    recipe = run.recipe
    batches = run.batches()
    shape = recipe.model.architecture
    size = settled(recipe.train.micro_batch_size)
    config = transformers_config(shape.plain() | {"vocab_size": -(-shape.vocab_size // PAD_TO) * PAD_TO})
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = shape.dropout
    config.scale_attn_by_inverse_layer_idx = shape.scale_by_inverse_layer
    torch.manual_seed(recipe.seed)
    with GPU:
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.optim.lr, weight_decay=0.1, fused=True)

    @torch.compile
    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cuda", DTYPES[recipe.train.precision]):
            logits = model(inputs).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    losses, speeds = [], []
    for step in range(1, steps + 1):
        inputs, targets, _ = on_device(batches.read(batches.windows(step)), GPU)
        torch.cuda.synchronize()
        began = time.perf_counter()
        total = torch.zeros((), device=GPU)
        for micro_batch in zip(inputs.split(size), targets.split(size)):
            loss = loss_of(*micro_batch) * (size / len(inputs))
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())  # which waits for the update too
        speeds.append(inputs.numel() / (time.perf_counter() - began))
    return {"losses": losses, "speed": median(speeds[WARM_UP:])}


def attention(rows: int, length: int, heads: int, kv_heads: int, head_size: int, calls: int) -> dict[str, Any]:
    """Seconds for causal attention, forward and backward in bf16, and how far flex's result is from flash's."""
    from ostro.model.flex import flex_mask

    scale = head_size**-0.5

    def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads != kv_heads).transpose(1, 2)

    with repeatable(GPU, 1):
        inputs = [
            torch.randn(rows, length, count, head_size, dtype=torch.bfloat16, device=GPU, requires_grad=True)
            for count in (heads, kv_heads, kv_heads)
        ]
        mask = flex_mask(torch.zeros(rows, length, dtype=torch.long, device=GPU))
        flex = partial(mask.attend, scale=scale, cap=None)
        seconds = {"flash": _seconds(fused, inputs, calls), "flex": _seconds(flex, inputs, calls)}
        with without_determinism():
            seconds["free"] = _seconds(fused, inputs, calls)
        expected = fused(*inputs).detach().float()
        gap = (flex(*inputs).detach().float() - expected).norm() / expected.norm()
        return {"seconds": seconds, "gap": gap.item()}


def _seconds(attend: Callable[..., Tensor], inputs: list[Tensor], calls: int) -> float:
    upstream = torch.randn_like(inputs[0])
    rounds = []
    for _ in range(WARM_UP + 3):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            torch.autograd.grad(attend(*inputs), inputs, upstream)
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - began) / calls)
    return median(rounds[WARM_UP:])
