"""What each gradient reducer costs: time on loopback, and bytes and time between two hosts.

The hosts are network namespaces joined by a veth pair, which needs root and iproute2. The reducers take steps in turn,
so that they meet the same noise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch.distributed as dist

from benchmarks.common import PLAIN, show
from ostro import api
from ostro.model.weights import initial_weights
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import repeatable
from ostro.runtime.launch import launch
from ostro.runtime.world import World, joined
from ostro.train.trainer import Trainer

REDUCERS = ("native", "exact", "ordered")
MICRO_BATCH = 8  # sequences of 256 tokens
WIRE = "wire"
SENT = Path(f"/sys/class/net/{WIRE}/statistics/tx_bytes")
LAYOUTS: dict[str, dict[str, Any]] = {"replicas": {"shard": "none"}, "hybrid": {"shard": "full", "replicas": 2}}


def trainer_for(world: World, folder: str, parallel: dict[str, Any], accumulation: int, size: int) -> Trainer:
    run = RunFolder(folder)
    batch = {"train.batch_size": world.size * size * accumulation, "train.micro_batch_size": size}
    run.recipe = run.recipe.with_values(batch | {"parallel": parallel})
    trainer = Trainer(run.recipe, run.batches(), world)
    trainer.begin(initial_weights(run.recipe.model.architecture, 0))
    trainer.forward_backward(trainer.batch(1), world.accumulation_steps(world.size))  # which allocates
    return trainer


def timed(trainer: Trainer) -> float:
    trainer.world.barrier()
    began = time.perf_counter()
    trainer.step()
    return time.perf_counter() - began


def against_native(trainers: list[Trainer], rounds: int) -> list[float]:
    """The first's seconds, and the others' over it, as medians."""
    turns = [[timed(each) for each in trainers[::order]][::order] for order in ([1, -1] * rounds)[:rounds]]
    ratios = [median(turn[index] / turn[0] for turn in turns) for index in range(1, len(trainers))]
    return [median(turn[0] for turn in turns), *ratios]


def on_loopback(world: World, folder: str, rounds: int) -> list[list[Any]]:
    rows = []
    with repeatable(world.device("cpu"), 1):
        for shard in ("none", "optimizer", "full") if world.size > 1 else ("none",):
            layouts = [{"shard": shard, "reduce": reduce} for reduce in REDUCERS[: 1 + world.size]]
            trainers = [trainer_for(world, folder, layout, 8, MICRO_BATCH) for layout in layouts]
            rows.append([world.size, shard, *against_native(trainers, rounds), "-"][:5])
    return rows


def bytes_between_hosts(world: World, folder: str, rounds: int) -> list[list[Any]]:
    rows = []
    for (name, layout), accumulation in product(LAYOUTS.items(), (2, 16)):
        row: list[Any] = [name, accumulation]
        for reduce in REDUCERS[: 3 if name == "replicas" else 2]:
            trainer = trainer_for(world, folder, layout | {"reduce": reduce}, accumulation, 1)
            world.barrier()
            before = int(SENT.read_text())
            trainer.step()
            world.barrier()
            sent = int(SENT.read_text()) - before
            plan = api.plan(trainer.recipe, nproc=world.size, gpus_per_node=world.local_size)
            row.append(f"{sent / 1e6:.2f} ({world.local_size * plan.bytes_per_step['between_nodes'] / 1e6:.2f})")
        rows.append([*row, "-"][:5])
    return rows


def time_between_hosts(world: World, folder: str, rounds: int) -> list[list[Any]]:
    """The link is slowed until `native`'s bytes take a tenth of its step."""
    trainers = [trainer_for(world, folder, {"shard": "none", "reduce": each}, 16, MICRO_BATCH) for each in REDUCERS]
    before = int(SENT.read_text())
    seconds = timed(trainers[0])
    rate = world.broadcast(round(8 * (int(SENT.read_text()) - before) / (seconds / 9)))
    limit = ["tbf", "rate", f"{rate}bit", "burst", "64kb", "latency", "1s"]
    subprocess.run(["tc", "qdisc", "add", "dev", WIRE, "root", *limit], check=True)
    return [[round(rate / 1e6), *against_native(trainers, rounds)]]


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    def ip(*words: str) -> None:
        subprocess.run(["ip", *words], check=True)

    hosts = [f"ostro-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("link", "add", WIRE, "netns", hosts[0], "type", "veth", "peer", WIRE, "netns", hosts[1])
        for number, host in enumerate(hosts):
            ip("-n", host, "address", "add", f"10.78.0.{number + 1}/24", "dev", WIRE)
            for interface in ("lo", WIRE):
                ip("-n", host, "link", "set", interface, "up")
        yield hosts


def on_two_hosts(job: str, ranks_each: int, folder: str, rounds: int) -> Any:
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        processes = []
        for rank in range(2 * ranks_each):
            order = json.dumps([job, f"{scratch}/store", rank, 2 * ranks_each, folder, rounds])
            own = {"GLOO_SOCKET_IFNAME": WIRE, "LOCAL_WORLD_SIZE": str(ranks_each)}
            command = ["ip", "netns", "exec", hosts[rank // ranks_each], sys.executable, "-m", "benchmarks.reducers"]
            process = subprocess.Popen([*command, "--rank", order], env=os.environ | own, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return json.loads(processes[0].communicate()[0])


def be_a_rank(job: str, store: str, rank: int, size: int, folder: str, rounds: int) -> None:
    with joined(dist.FileStore(store, size), rank, size) as world, repeatable(world.device("cpu"), 1):
        work = bytes_between_hosts if job == "bytes" else time_between_hosts
        print(json.dumps(work(world, folder, rounds)), flush=True)
        world.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["loopback", "bytes", "link"], help="loopback, bytes, link")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        be_a_rank(*json.loads(options.rank))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/run"
        times = ["native, s/step", "exact/native", "ordered/native"]
        api.train("llama-tiny", PLAIN | {"run_dir": folder, "runtime.device": "cpu"}, nproc=1, stop_at=0)
        if "loopback" in options.parts:
            order = {"folder": folder, "rounds": options.rounds}
            rows = [row for ranks in (1, 2) for row in launch("benchmarks.reducers:on_loopback", order, ranks)]
            show(["ranks", "shard", *times], *rows)
        if "bytes" in options.parts:
            show(["MB from a host (planned)", "accumulation", *REDUCERS], *on_two_hosts("bytes", 2, folder, 1))
        if "link" in options.parts:
            show(["Mbit/s", *times], *on_two_hosts("link", 1, folder, options.rounds))


if __name__ == "__main__":
    main()
