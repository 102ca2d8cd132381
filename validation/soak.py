"""Strikes a run with faults at random steps over its whole length: kills of a rank and of the launcher, frozen ranks,
damaged checkpoints and the loss of its folder. It must end on the unbroken run's bits, with every step recorded once.

The launcher deals with what strikes a rank. The rest ends the launcher too, and the command is then given again, on a
random number of ranks.
"""

import argparse
import logging
import multiprocessing
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from ostro import api
from ostro.runs.folder import RunFolder
from ostro.runtime.watchdog import read_beats
from validation.forked import PRELOAD, forked_ranks

RECIPE = """
extends: llama-tiny
tokenizer: {train: {vocab_size: 300, max_characters: 100000}}
model: {layers: 1, width: 32, heads: 2, context: 32, dropout: 0.1}
data: {seq_len: 32}
train: {batch_size: 6, micro_batch_size: 2}
checkpoint: {every: 3, keep: 2}
eval: {every: 37, max_tokens: 256, sample_tokens: 0}
probes: {every: 41}
guard: {crosscheck_every: 20}
trackers: {tensorboard: false, report: false}
runtime: {device: cpu, threads: 1, stall_minutes: 0.025}
"""
FAULTS = {
    "rank killed": 4,
    "launcher killed": 2,
    "rank frozen": 1,
    "checkpoint damaged": 2,
    "folder lost": 1,
}  # weights
STEPS_PER_FAULT = 10
_CONTEXT = multiprocessing.get_context("forkserver")


def _launcher(recipe: Path, overrides: list[str], nproc: int) -> None:
    logging.getLogger().addHandler(logging.NullHandler())
    with forked_ranks():
        api.train(recipe, overrides, nproc=nproc, restarts=10**6)


class Soak:
    def __init__(self, recipe: Path, overrides: list[str], run: RunFolder, draw: random.Random) -> None:
        self.recipe = recipe
        self.overrides = overrides
        self.run = run
        self.draw = draw
        self.struck: Counter[str] = Counter()
        self.in_saves = 0
        self.launcher = self._launch()

    def strike(self, step: int, fault: str) -> None:
        """Once a launch that is unharmed has taken that step."""
        ranks = self._await(step)
        if self.draw.random() < 0.3:
            deadline = time.monotonic() + 0.2
            while not self._is_saving() and time.monotonic() < deadline:
                time.sleep(0.001)
        self.in_saves += 1 if self._is_saving() else 0
        if fault.startswith("rank"):
            self.draw.choice(ranks).send_signal(signal.SIGKILL if fault == "rank killed" else signal.SIGSTOP)
        else:
            self.launcher.kill()
            self.launcher.join()
        while any(map(_is_alive, ranks)):  # the launcher ends them, or they notice that it has gone
            time.sleep(0.005)
        if fault == "checkpoint damaged" and (saved := self.run.checkpoints.all()[1:]):
            file = self.draw.choice(sorted(saved[-1].path.iterdir()))
            file.write_bytes(file.read_bytes()[:-9])
        elif fault == "folder lost":
            shutil.rmtree(self.run.path)
        if not fault.startswith("rank"):
            self.launcher = self._launch()
        self.struck[fault] += 1

    def _launch(self) -> BaseProcess:
        overrides = [*self.overrides, f"parallel.shard={self.draw.choice(['none', 'none', 'optimizer', 'full'])}"]
        process = _CONTEXT.Process(target=_launcher, args=(self.recipe, overrides, self.draw.choice([1, 2, 2, 3])))
        process.start()
        return process

    def _await(self, step: int) -> list[psutil.Process]:
        while self.launcher.is_alive():
            with suppress(psutil.NoSuchProcess):
                ranks = psutil.Process(self.launcher.pid).children()
                start = self.run.last_status_event() or {"event": "none"}
                beating = {beat.pid for beat in read_beats(self.run.path)}
                is_training = start["event"] == "start" and ranks and beating == {rank.pid for rank in ranks}
                if is_training and self.run.last_step() >= max(step, start["step"] + 4) and self._has_moved():
                    return ranks
            time.sleep(0.01)
        raise SystemExit(f"The run ended with status {self.launcher.exitcode} before step {step}. See its logs.")

    def _has_moved(self) -> bool:
        """A record that a killed launch left stands still."""
        step = self.run.last_step()
        time.sleep(0.03)
        return self.run.last_step() > step

    def _is_saving(self) -> bool:
        return any(self.run.checkpoints.path.glob(".step-*.tmp"))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def soak(folder: Path, faults: int, seed: int) -> str:
    _CONTEXT.set_forkserver_preload(PRELOAD)
    recipe = folder / "soak.yaml"
    draw = random.Random(seed)
    last = STEPS_PER_FAULT * faults
    recipe.write_text(RECIPE)
    common = [f"seed={seed}", f"train.steps={last + 60}"]
    run = RunFolder(folder / "struck")
    unbroken = api.train(recipe, [*common, f"run_dir={folder / 'whole'}", "runtime.stall_minutes=auto"], nproc=1)
    whole = RunFolder(unbroken.run_dir)
    began = time.monotonic()
    struck = Soak(recipe, [*common, f"run_dir={run.path}", f"checkpoint.mirror=file://{folder}/mirror"], run, draw)
    try:
        for first in range(0, last, STEPS_PER_FAULT):
            struck.strike(first + draw.randrange(STEPS_PER_FAULT), draw.choices([*FAULTS], [*FAULTS.values()])[0])
        struck.launcher.join()
    finally:
        struck.launcher.kill()
    seconds = time.monotonic() - began
    if struck.launcher.exitcode or not api.compare(whole.path, run.path).identical:
        raise SystemExit("The run that was struck has failed, or has other bits than the unbroken one.")
    for ours, theirs in zip(run.step_journals, whole.step_journals, strict=True):
        if [line["step"] for line in ours] != [line["step"] for line in theirs]:
            raise SystemExit(f"{ours.path.name} does not hold each step once.")
    tokens = run.recipe.train.batch_size * run.recipe.data.seq_len
    useful = sum(tokens / line["tokens_per_second"] for line in run.metrics)
    kinds = ", ".join(f"{count} x {fault}" for fault, count in sorted(struck.struck.items()))
    return (
        f"{faults} faults ({kinds}), {struck.in_saves} in a save: both runs end on {unbroken.fingerprint}. "
        f"Of {seconds:.0f} s, {useful:.1f} s ({useful / seconds:.0%}) went to the {unbroken.steps} steps on record."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(Path(scratch), options.faults, options.seed))
