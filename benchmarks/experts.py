"""Tokens/s and peak memory of a small OLMoE on 2 CPU cores: `ostro train` against transformers in each setting."""

import argparse
import sys
from functools import partial
from statistics import median

from benchmarks.common import run_function, show
from benchmarks.training import CLOSE, CORES, Sample, Workload, ostro
from ostro.config.architecture import override, settle
from ostro.config.presets import PRESETS
from ostro.hf.families import family_of
from ostro.runtime.matmul import onednn_is_faster

SMALL = {"layers": 4, "width": 256, "heads": 4, "context": 512}  # with 64 experts of half that width, 8 for each token


def small_olmoe(vocabulary: int | None) -> Workload:
    changes = SMALL | ({"vocab_size": vocabulary} if vocabulary else {})
    return Workload(settle(override(PRESETS["olmoe-1b-7b"], changes)), 4, 512, 5)


def peer(work: Workload, experts: str, compiled: bool = False, onednn: bool = False) -> Sample:
    shape = {"batch_size": work.batch_size, "seq_len": work.seq_len, "steps": work.steps}
    shape |= {"threads": CORES, "onednn": onednn}
    config = family_of(work.model).config_of(work.model)
    outcome = run_function("benchmarks.experts_peer:train", config, shape, experts, compiled)
    return Sample(work.batch_size * work.seq_len / median(outcome.result[1:]), outcome.peak_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="later ones repeat only what may be the fastest")
    parser.add_argument("--vocabulary", type=int, help="in place of OLMoE's; 4096 leaves most FLOPs to the blocks")
    options = parser.parse_args()
    work = small_olmoe(options.vocabulary)
    running = {
        "Ostro": partial(ostro, work),
        "transformers, eager": partial(peer, work, "eager"),
        "transformers, grouped_mm": partial(peer, work, "grouped_mm"),
        "transformers, grouped_mm, compiled": partial(peer, work, "grouped_mm", compiled=True),
    }
    if onednn_is_faster():  # for large matmuls, though each new shape costs it a kernel
        running["transformers, grouped_mm, oneDNN"] = partial(peer, work, "grouped_mm", onednn=True)
        running["transformers, grouped_mm, oneDNN, compiled"] = partial(peer, work, "grouped_mm", True, onednn=True)
    samples: dict[str, list[Sample]] = {name: [] for name in running}
    for _ in range(options.rounds):
        for name, measure in running.items():
            samples[name].append(measure())
            print(name, samples[name][-1], file=sys.stderr, flush=True)
        peers = {name: median(each.speed for each in samples[name]) for name in running if "Ostro" not in name}
        running = {
            name: running[name] for name in running if name not in peers or peers[name] >= CLOSE * max(peers.values())
        }
    rows = []
    for name, found in samples.items():
        ratio = median(ours.speed / theirs.speed for ours, theirs in zip(samples["Ostro"], found))  # within each round
        rows.append([name, len(found), *(round(median(column)) for column in zip(*found)), ratio])
    show(["small OLMoE", "rounds", "tokens/s", "peak MB", "Ostro's speed, x"], *rows)


if __name__ == "__main__":
    main()
