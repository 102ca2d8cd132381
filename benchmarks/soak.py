"""Kills a run again and again, also in the middle of saves, and resumes it on a random number of ranks.
It must end on the unbroken run's bits, with every step recorded once."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ostro import api
from ostro.runs.folder import RunFolder

RECIPE = """
extends: llama-tiny
tokenizer: {train: {vocab_size: 300, max_characters: 100000}}
model: {layers: 2, width: 32, heads: 2, context: 32, dropout: 0.1}
data: {seq_len: 32}
train: {batch_size: 10, micro_batch_size: 2}
checkpoint: {every: 2, keep: 1}
eval: {every: 7, max_tokens: 256, sample_tokens: 0}
probes: {every: 11}
runtime: {device: cpu, threads: 1}
"""


def kill_once(command: list[str], run: RunFolder, draw: random.Random) -> bool:
    """True if the kill left a save unfinished. The other ranks end themselves when the launcher dies."""

    def saving() -> bool:
        return any(run.checkpoints.path.glob(".step-*.tmp"))

    starts, moment = len(list(run.events)), draw.choice(["start-up", *["training"] * 4, *["save"] * 4])
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while moment != "start-up" and len(list(run.events)) == starts and process.poll() is None:
            time.sleep(0.02)
        time.sleep(draw.uniform(0, 3 if moment == "start-up" else 0.4))
        while moment == "save" and not saving() and process.poll() is None:
            pass
        if process.poll() is not None:
            raise SystemExit(f"The run ended before it could be killed:\n{process.communicate()[1]}")
        process.kill()
        process.communicate()  # returns once every rank has closed its standard error
    return saving()


def soak(folder: Path, kills: int, seed: int) -> str:
    recipe, draw, steps = folder / "soak.yaml", random.Random(seed), f"train.steps={40 + 12 * kills}"
    recipe.write_text(RECIPE)
    whole = RunFolder(api.train(recipe, [steps, f"run_dir={folder / 'whole'}"], nproc=1).run_dir)
    run, in_saves = RunFolder(folder / "killed"), 0
    for _ in range(kills):
        layout = [f"parallel.shard={draw.choice(['none', 'optimizer', 'full'])}", f"--nproc={draw.randint(1, 3)}"]
        command = [sys.executable, "-m", "ostro", "train", str(recipe), steps, f"run_dir={run.path}", *layout]
        in_saves += kill_once(command, run, draw)
    reached = (run.metrics.last() or {}).get("step", 0)
    result = api.train(recipe, [steps, f"run_dir={run.path}"], nproc=1)
    if not api.compare(whole.path, run.path).identical:
        raise SystemExit("The killed run has other bits than the unbroken one.")
    for ours, theirs in zip(run.step_journals, whole.step_journals):
        if [line["step"] for line in ours] != [line["step"] for line in theirs]:
            raise SystemExit(f"{ours.path.name} does not hold each step once.")
    return f"{kills} kills over {reached} steps, {in_saves} in a save: both runs end on {result.fingerprint}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(Path(scratch), options.kills, options.seed))
