"""Tokens/s and peak memory of one class of transformers on 2 CPU cores: under `ostro train`, and under its Trainer."""

import argparse
import sys
from functools import partial
from statistics import median

from benchmarks.common import show
from benchmarks.peers import transformers_config
from benchmarks.training import WORKLOADS, ostro, peer
from ostro.hf.families import open_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="also the Trainer with torch.compile")
    options = parser.parse_args()
    work = WORKLOADS[options.workload]
    config = transformers_config(work.model.plain()).to_diff_dict()
    contenders = {
        "Ostro": partial(ostro, work._replace(model=open_config(config, options.workload, "transformers")[1])),
        "Trainer": partial(peer, sys.executable, "transformers_trainer", work, False),
    }
    if options.compiled:
        contenders["Trainer, compiled"] = partial(peer, sys.executable, "transformers_trainer", work, True)
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(options.rounds)]
    rows = []
    for name in contenders:
        speed, memory = (median(column) for column in zip(*(each[name] for each in rounds)))
        ratio = median(each["Ostro"].speed / each[name].speed for each in rounds)  # within each round
        rows.append([name, round(speed), round(memory), ratio])
    show([options.workload, "tokens/s", "peak MB", "Ostro's speed, x"], *rows)


if __name__ == "__main__":
    main()
