"""The GPU tests, then Ostro's speed on one GPU: against transformers, without determinism, and in attention.

It needs no network. Each part has its share of the time, and one that fails or runs out does not stop the others.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import WARM_UP, function_call, show
from ostro.config.loader import load_recipe
from ostro.config.recipe import Recipe
from ostro.model import cost
from ostro.runs.folder import RunFolder
from ostro.setup.resolving import resolve_model
from tests.pretend_gpu import process, shim

ROOT = Path(__file__).parents[1]
STEPS = 9  # the recipe's first checkpoint after step 0 would come at 10
# The model keeps its vocabulary. Few ids make the embedding's backward pass no easier.
OFFLINE = ["tokenizer={path: null, train: {vocab_size: 4096}}", "eval.tasks=[]", "data.validation_fraction=0.01"]
OFFLINE += ["trackers.report=false"]  # which would need Plotly
SMALL = ["model.layers=2", "model.width=64", "model.heads=4", "model.kv_heads=0", "model.mlp_width=128"]
SMALL += ["model.vocab_size=4096", "data.seq_len=64", "train.batch_size=8", "optim.warmup_steps=2", "optim.lr=3e-3"]
# Rows, length, heads, key heads and head size of a micro-batch, and calls in a timing.
ATTENTION = {"gpt2-small": (16, 1024, 12, 12, 64, 50), "llama-1b": (2, 4096, 32, 8, 64, 20)}


class PartFailed(Exception):
    pass


@dataclass
class Bench:
    text: str
    pretend: bool
    folder: Path
    deadline: float  # of the part under way
    peak: float = 0.0  # FLOP/s

    def python(self, *arguments: str) -> str:
        """Its output. The log is held back, since that of a pretend run has speeds in it."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "OSTRO_CACHE": str(self.folder / "cache")}
        if self.pretend:
            environment["PYTHONPATH"] = process.search_path()
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
            child = subprocess.Popen(
                [sys.executable, *arguments], stdout=output, stderr=log, env=environment, cwd=ROOT, process_group=0
            )
            try:
                failure = "failed" if child.wait(max(0, self.deadline - time.monotonic())) else None
            except subprocess.TimeoutExpired:
                failure = "ran out of time; give it more with --minutes or --only"
            finally:
                with suppress(ProcessLookupError):  # with its workers, which would slow the next part down
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            output.seek(0)
            log.seek(0)
            if not failure:
                return output.read()
            lines = (output.read() + log.read()).splitlines()[-60:]
        lines = [line for line in lines if not (self.pretend and re.search(r"/s\b|MFU|per_second", line))]
        raise PartFailed("\n".join([failure, *lines]))

    def job(self, name: str, *arguments: Any) -> Any:
        return json.loads(self.python(*function_call(f"benchmarks.gpu_jobs:{name}", *arguments)).splitlines()[-1])

    def overrides(self, *own: str) -> list[str]:
        given = [*OFFLINE, f"data.train={json.dumps(self.text)}", *own, *(SMALL if self.pretend else ())]
        return list({each.partition("=")[0]: each for each in given}.values())  # a key's last value

    def report(self, title: str, facts: dict[str, Any], timings: dict[str, Any]) -> None:
        """All results are printed here, so that no pretend timing is."""
        print(f"\n{title}")
        show(*([f"  {name}", value] for name, value in (facts if self.pretend else facts | timings).items()))

    def speed(self, recipe: Recipe, tokens_per_second: float) -> dict[str, Any]:
        length = recipe.data.seq_len
        flops = tokens_per_second * cost.sequence_cost(recipe.model, length).flops / length
        share = f", {flops / self.peak:.0%} of the matmul's" if self.peak else ""
        return {"tokens/s": round(tokens_per_second), "TFLOP/s": f"{flops / 1e12:.0f}{share}"}


def _losses(losses: list[float]) -> dict[str, str]:
    return {"loss": f"{losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"}


def tests(bench: Bench) -> None:
    if bench.pretend:
        print("\nThe GPU tests need a real GPU, and were not run.")
        return
    output = bench.python("-m", "pytest", "-n", "8", "-m", "gpu", "--tb=short", "tests/gpu")
    bench.report("The GPU tests", {"result": output.splitlines()[-1]}, {})


def train(bench: Bench) -> None:
    run = RunFolder(bench.folder / "run")
    command = ["train", "gpt2-small", *bench.overrides(f"run_dir={run.path}"), "--nproc", "1"]
    bench.python("-m", "ostro", *command, "--stop-at", str(STEPS))
    recipe = run.recipe
    lines = list(run.metrics)
    if recipe.runtime.device != "cuda":
        raise PartFailed(f"failed: the run chose {recipe.runtime.device}")
    ours = median(line["tokens_per_second"] for line in lines[WARM_UP:])
    chosen = f"{recipe.train.precision}, micro-batches of {recipe.train.micro_batch_size}"
    facts = {"auto chose": f"{recipe.runtime.device}, {chosen}, compile={recipe.runtime.compile}"}
    bench.report("ostro train gpt2-small", facts | _losses([line["loss"] for line in lines]), bench.speed(recipe, ours))

    peer = bench.job("transformers_loop", str(run.path), STEPS)
    timings = bench.speed(recipe, peer["speed"]) | {"Ostro's speed": f"{ours / peer['speed']:.2f}x"}
    bench.report("transformers, compiled, on the same batches", _losses(peer["losses"]), timings)


def steps(name: str, own: list[str], bench: Bench) -> None:
    overrides = bench.overrides(*own)
    found = bench.job("steps_with_and_without_determinism", name, overrides, 3)
    timings = bench.speed(resolve_model(load_recipe(name, overrides), None), found["speed"])
    timings["tokens/s without determinism"] = round(found["free_speed"])
    timings["time that determinism adds"] = f"{found['free_speed'] / found['speed'] - 1:.1%}"
    facts = {"micro-batch": found["micro_batch_size"]} | _losses(found["losses"])
    bench.report(f"Steps of {name}, with and without determinism in turn", facts, timings)


def attention(bench: Bench) -> None:
    for name, shape in {"a small model": (1, 160, 4, 2, 16, 1)}.items() if bench.pretend else ATTENTION.items():
        found = bench.job("attention", *shape)
        seconds = found["seconds"]
        labels = {"flash": "flash", "flex": "flex", "free": "cuDNN first, without determinism"}
        timings = {f"{label}, ms": f"{1e3 * seconds[key]:.3f}" for key, label in labels.items()}
        timings["flex's speed over flash's"] = f"{seconds['flash'] / seconds['flex']:.2f}x"
        facts = {"flex's relative distance from flash": f"{found['gap']:.1e}"}
        bench.report(f"Causal attention of {name}, forward and backward", facts, timings)


# With each one's share of the time. What a part leaves over goes to the next.
PARTS: dict[str, tuple[Callable[[Bench], None], int]] = {
    "tests": (tests, 18),
    "train": (train, 18),
    "llama": (partial(steps, "llama-1b", ["train.batch_size=32"]), 11),
    "attention": (attention, 5),
    "determinism": (partial(steps, "gpt2-small", []), 6),
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="builtin:python-stdlib", help="what `data.train` takes")
    parser.add_argument("--pretend", action="store_true", help="small models on the pretend GPU, with no timings")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=9.7, help="for the whole command")
    options = parser.parse_args()
    options.pretend |= process.installed()
    if options.pretend and (reason := shim.obstacle()):
        parser.error(reason)
    if not options.text.startswith("builtin:"):
        if not Path(options.text).exists():
            parser.error(f"there is no file or folder {options.text}")
        options.text = str(Path(options.text).absolute())
    return options


def _meet_device(bench: Bench) -> None:
    try:
        device = bench.job("device", not bench.pretend)
    except PartFailed as failure:
        raise SystemExit(f"Looking for the GPU {failure}") from None
    if not device:
        raise SystemExit("torch sees no GPU. With --pretend, small models run on a pretend one.")
    if bench.pretend:
        print(f"A pretend GPU, torch {device['torch']}: small models, computed by the CPU. No timing is shown.")
    else:
        bench.peak = device["peak"]
        print(f"{device['name']}, torch {device['torch']}: a bf16 matmul runs at {bench.peak / 1e12:.0f} TFLOP/s")


def main() -> None:
    options = _options()
    failed = []
    end = time.monotonic() + 60 * options.minutes
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.text, options.pretend, Path(folder), end)
        _meet_device(bench)
        waiting = {name: part for name, part in PARTS.items() if name in options.only}
        for name, (part, share) in list(waiting.items()):
            now = time.monotonic()
            bench.deadline = now + (end - now) * share / sum(each for _, each in waiting.values())
            del waiting[name]
            try:
                part(bench)
            except PartFailed as failure:
                failed.append(name)
                print(f"\nThe part `{name}` {failure}", flush=True)
    if failed:
        raise SystemExit(f"\nUnfinished: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
