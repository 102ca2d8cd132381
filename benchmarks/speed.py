"""Tokens/s and peak memory of `ostro train` in the cases below: against its own variants, and against other trainers.

Contenders take turns, each in a process of its own, and a ratio is the median of those within each round. The first
round tries the peers in all their settings, and later rounds repeat those that may be the fastest.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from benchmarks.common import PLAIN, run_function, show
from ostro.config.recipe import Recipe
from ostro.hf.families import family_of
from ostro.runtime import machine
from ostro.runtime.determinism import onednn_is_faster

WARM_UP = 2  # steps that are not timed: the first compiles, and the second may still allocate
CLOSE = 0.9  # of the fastest peer; one round is too noisy to tell closer ones apart
DEFAULT, FREE = "Ostro", "Ostro, without determinism"
Overrides = dict[str, Any]
# With no network: the model keeps its vocabulary, and the text has a small tokenizer of its own.
OFFLINE: Overrides = {"tokenizer": {"path": None, "train": {"vocab_size": 4096}}, "data.validation_fraction": 0.01}
OFFLINE |= {"eval": {"max_tokens": 1, "sample_tokens": 0, "tasks": []}, "trackers.report": False}
PRETEND: Overrides = {"model.layers": 2, "model.width": 64, "model.heads": 4, "model.kv_heads": 0}
PRETEND |= {"model.mlp_width": 128, "model.vocab_size": 4096, "data.seq_len": 64, "train.batch_size": 8}
PRETEND |= {"optim.warmup_steps": 2, "optim.lr": 3e-3}


class Case(NamedTuple):
    recipe: str | dict[str, Any]
    overrides: Overrides
    steps: int
    variants: dict[str, Overrides] = {}  # of Ostro, beside its defaults
    peers: tuple[str, ...] = ()
    nproc: int | None = None


def _on_cpu(batch_size: int, seq_len: int, **model: Any) -> tuple[dict[str, Any], Overrides]:
    return {"model": model, "runtime": {"device": "cpu"}}, {"train.batch_size": batch_size, "data.seq_len": seq_len}


SMALL: Overrides = {"layers": 4, "width": 256, "heads": 4}
MINI = _on_cpu(8, 256, preset="gpt2-small", vocab_size=50257, context=256, **SMALL)
LLAMA = _on_cpu(8, 256, preset="llama-2-7b", context=256, **SMALL)
PEERS = "transformers", "litgpt"
SHARDED = {f"shard: {shard}": {"parallel.shard": shard} for shard in ("optimizer", "full")}
MASKS: dict[str, Overrides] = {"a window of 128": {"model.window": 128}, "a soft cap": {"model.attention_cap": 50}}
MASKS["document masks"] = {"data.mask_documents": True}
STOCK_LLAMA = {"model_type": "llama", "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 688}
STOCK_LLAMA |= {"num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 256}
NO_DETERMINISM = {FREE: {"runtime.kernels": {"attention": "sdpa"}}}
CASES = {
    "mini": Case(*MINI, 14, peers=PEERS),
    "gpt2-small": Case(*_on_cpu(2, 1024, preset="gpt2-small", vocab_size=50257), 5, peers=PEERS),
    "smollm2": Case(*_on_cpu(2, 1024, preset="smollm2-135m", vocab_size=49152), 5, peers=PEERS),
    # 64 experts of half the width, and 8 for each token
    "mixture": Case(*_on_cpu(4, 512, preset="olmoe-1b-7b", context=512, **SMALL), 10, peers=PEERS),
    "transformers-class": Case(
        *_on_cpu(8, 256, implementation="transformers", config=STOCK_LLAMA), 14, peers=PEERS[:1]
    ),
    "settings": Case(
        *LLAMA,
        14,
        {
            "bf16, not compiled": {"runtime.compile": False},
            "fp32, compiled": {"train.precision": "fp32"},
            "fp32, not compiled": PLAIN,
            "portable": {"runtime.arithmetic": "portable"},
            "a probe at every step": {"probes.every": 1},
        },
    ),
    "quickstart": Case(
        "quickstart", {}, 24, {"bf16, not compiled": {"runtime.compile": False}, "fp32, not compiled": PLAIN}
    ),
    "sharding": Case("llama-tiny", {"runtime.threads": 1, "parallel.shard": "none"}, 14, SHARDED, nproc=2),
    "long": Case(*_on_cpu(1, 16384, preset="llama-2-7b", layers=2, width=64, heads=2, kv_heads=2), 3, MASKS, nproc=1),
    "gpu-gpt2": Case("gpt2-small", {"model.dropout": 0}, 9, NO_DETERMINISM, PEERS[:1], nproc=1),
    "gpu-llama": Case(
        "llama-1b",
        {"train.batch_size": 64},
        5,
        {"fp8": {"train.precision": "fp8"}} | NO_DETERMINISM,
        PEERS[:1],
        nproc=1,
    ),
}


class Sample(NamedTuple):
    seconds: float  # of a step
    memory: float  # the host's, in MB: the largest process's peak, for each process
    outcome: dict[str, Any] = {}  # of a run of Ostro's


def ostro(case: Case, overrides: Overrides, deterministic: bool = True, **environment: str) -> Sample:
    overrides = OFFLINE | case.overrides | {"train.steps": case.steps} | overrides
    done = run_function("benchmarks.timed_run:train", case.recipe, overrides, case.nproc, deterministic, **environment)
    return Sample(median(done.result["seconds"][WARM_UP:]), done.result["processes"] * done.peak_mb, done.result)


def peer(python: str, job: dict[str, Any]) -> Sample:
    done = run_function("benchmarks.peers:train", job, python=python)
    return Sample(median(done.result[WARM_UP:]), done.peak_mb)


def peers_of(case: Case, recipe: Recipe, python: str) -> dict[str, Callable[[], Sample]]:
    """Each on the run's model and batch, in the best precision that the device has, compiled and not."""
    model, on_gpu = recipe.model.architecture, recipe.runtime.device == "cuda"
    has_bf16 = on_gpu or {"avx512_bf16", "amx_bf16"} & set(machine.cpu_info().get("flags", "").split())
    job = {"model": model.plain(), "config": model.config or family_of(model).config_of(model), "steps": case.steps}
    job |= {"device": recipe.runtime.device, "precision": "bf16" if has_bf16 else "fp32", "onednn": onednn_is_faster()}
    job |= {"seq_len": recipe.data.seq_len, "batch_size": recipe.train.batch_size}
    job["micro_batch_size"] = recipe.train.micro_batch_size if on_gpu else recipe.train.batch_size
    settings = {"compiled": {"compiled": True}} | ({} if on_gpu else {"eager": {"compiled": False}})
    found = {}
    for name in case.peers:
        for label, setting in settings.items():
            found[f"{name}, {label}"] = job | setting | {"peer": name, "experts": "grouped_mm"}
    if model.experts:
        found["transformers, eager, its loop over experts"] = found["transformers, eager"] | {"experts": "eager"}
        del found["litgpt, compiled"]  # its loop over experts compiles anew for each routing
    return {label: partial(peer, python, each) for label, each in found.items()}


def measure(case: Case, options: argparse.Namespace) -> tuple[Recipe, dict[str, list[Sample]]]:
    common = {"data.train": options.text} | (PRETEND if options.pretend else {})
    ours = {DEFAULT: partial(ostro, case, common)}
    for label, overrides in case.variants.items():
        ours[label] = partial(ostro, case, common | overrides, deterministic=label != FREE)
    if options.baseline:
        ours["the baseline"] = partial(ostro, case, common, PYTHONPATH=options.baseline)
    samples = {DEFAULT: [ours[DEFAULT]()]}
    recipe = Recipe.model_validate(samples[DEFAULT][0].outcome["recipe"])
    peers = peers_of(case, recipe, options.peers) if case.peers else {}
    peers = {label: each for label, each in peers.items() if not (options.no_eager and "eager" in label)}
    for number in range(options.rounds):
        for label, contender in (ours | peers).items():
            if len(samples.setdefault(label, [])) == number:
                samples[label].append(contender())
                print(label, *([] if options.pretend else samples[label][-1][:2]), file=sys.stderr, flush=True)
        times = {label: median(each.seconds for each in samples[label]) for label in peers}
        peers = {label: each for label, each in peers.items() if CLOSE * times[label] <= min(times.values())}
    return recipe, samples


def report(name: str, recipe: Recipe, samples: dict[str, list[Sample]], timed: bool) -> None:
    losses = samples[DEFAULT][0].outcome["losses"]
    print(f"\n{name}: {recipe.runtime.device}, {recipe.train.precision}, compile={recipe.runtime.compile}, ", end="")
    print(f"micro-batches of {recipe.train.micro_batch_size}, loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(recipe.runtime.kernels)
    tokens = recipe.train.batch_size * recipe.data.seq_len
    rows = []
    for label, found in samples.items():
        seconds, memory = median(each.seconds for each in found), median(each.memory for each in found)
        ratios = [theirs.seconds / own.seconds for own, theirs in zip(samples[DEFAULT], found)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([label, len(found), round(tokens / seconds), round(memory), spread])
        if label != FREE and len({each.outcome.get("fingerprint") for each in found}) > 1:
            raise SystemExit(f"The rounds of {label} ended on different weights.")
    if timed:
        show(["", "rounds", "tokens/s", "peak MB", "Ostro's speed, x"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", default="builtin:python-stdlib", help="what `data.train` takes")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--baseline", help="the src folder of another commit, to time with its own defaults")
    parser.add_argument("--no-eager", action="store_true", help="leave out the peers that are not compiled")
    parser.add_argument("--pretend", action="store_true", help="tiny models and no timings, for the pretend GPU")
    options = parser.parse_args()
    for name in options.cases:
        if name.startswith("gpu-") and not machine.gpus():
            parser.error(f"{name} needs a GPU, and torch sees none")
        report(name, *measure(CASES[name], options), timed=not options.pretend)


if __name__ == "__main__":
    main()
