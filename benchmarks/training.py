"""Tokens/s and peak memory of `ostro train` against a transformers loop, eager and compiled."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import run_function, run_ostro, show, steady_speed

LAYERS, WIDTH, HEADS, BATCH, LENGTH, THREADS = 4, 256, 4, 8, 256, 2


def transformers_loop(steps: int, compiled: bool) -> float:
    """At its best: fused attention, fused AdamW, no cache, and no time spent on data."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(THREADS)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(n_layer=LAYERS, n_embd=WIDTH, n_head=HEADS, n_positions=LENGTH, use_cache=False, **no_dropout)
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, fused=True)
    forward, speeds = torch.compile(model) if compiled else model, []
    for ids in torch.randint(config.vocab_size, (steps, BATCH, LENGTH)):
        began = time.perf_counter()
        forward(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        speeds.append(BATCH * LENGTH / (time.perf_counter() - began))
    return median(speeds[2:])


def ostro(steps: int, data: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        recipe, run = Path(folder, "mini.yaml"), Path(folder, "run")
        recipe.write_text(f"model: {{layers: {LAYERS}, width: {WIDTH}, heads: {HEADS}}}")
        settings = [f"run_dir={run}", f"data.train={data}", f"data.seq_len={LENGTH}", f"train.steps={steps}"]
        settings += [f"train.batch_size={BATCH}", f"train.micro_batch_size={BATCH}", f"runtime.threads={THREADS}"]
        settings += ["runtime.device=cpu", "eval.max_tokens=2048"]
        run_ostro("prepare", recipe, *settings)
        outcome = run_ostro("train", recipe, *settings, "--nproc", 1)
        return steady_speed(run), outcome.peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="builtin:python-stdlib")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    samples: dict[str, list[tuple[float, float]]] = {}
    for _ in range(options.rounds):
        samples.setdefault("Ostro", []).append(ostro(options.steps, options.data))
        for name, compiled in (("transformers, eager", False), ("transformers, compiled", True)):
            outcome = run_function("benchmarks.training:transformers_loop", options.steps, compiled)
            samples.setdefault(name, []).append((outcome.result, outcome.peak_mb))
    medians = {name: [median(column) for column in zip(*rounds)] for name, rounds in samples.items()}
    speed, memory = medians["Ostro"]
    rows = [[name, round(s), round(m), speed / s, memory / m] for name, (s, m) in medians.items()]
    show(["mini", "tokens/s", "peak MB", "Ostro's speed, x", "Ostro's memory, x"], *rows)


if __name__ == "__main__":
    main()
