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

# OLMoE's 64 experts of half the width, 8 for each token. So small a vocabulary leaves most FLOPs to the blocks.
SMALL = {"layers": 4, "width": 256, "heads": 4, "context": 512, "vocab_size": 4096}
WORK = Workload(settle(override(PRESETS["olmoe-1b-7b"], SMALL)), 4, 512, 8)


def peer(experts: str, compiled: bool = False, onednn: bool = False) -> Sample:
    shape = {"batch_size": WORK.batch_size, "seq_len": WORK.seq_len, "steps": WORK.steps}
    shape |= {"threads": CORES, "onednn": onednn}
    config = family_of(WORK.model).config_of(WORK.model)
    outcome = run_function("benchmarks.experts_peer:train", config, shape, experts, compiled)
    return Sample(WORK.batch_size * WORK.seq_len / median(outcome.result[1:]), outcome.peak_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="later ones repeat only what may be the fastest")
    running = {
        "Ostro": partial(ostro, WORK),
        "transformers, eager": partial(peer, "eager"),
        "transformers, grouped_mm": partial(peer, "grouped_mm"),
        "transformers, grouped_mm, compiled": partial(peer, "grouped_mm", compiled=True),
    }
    if onednn_is_faster():  # for large matmuls, though each new shape costs it a kernel
        running["transformers, grouped_mm, oneDNN"] = partial(peer, "grouped_mm", onednn=True)
    samples: dict[str, list[Sample]] = {name: [] for name in running}
    for _ in range(parser.parse_args().rounds):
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
