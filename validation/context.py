"""Context parallelism against one process: the first step's loss and gradients, and a rank's memory."""

import argparse
import resource
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from benchmarks.common import PLAIN, show
from ostro import api
from ostro.model.weights import initial_weights
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import repeatable
from ostro.runtime.launch import launch_workers
from ostro.runtime.world import World
from ostro.train.trainer import Trainer

# Every other layer has a window.
SETTINGS = {"model.layers": 4, "model.window": 512, "model.window_layers": [0, 2], "data.mask_documents": True}
SETTINGS |= {"train.batch_size": 1, "train.micro_batch_size": 1, "runtime.device": "cpu", "runtime.threads": 1}


def kept_for_backward(trainer: Trainer) -> int:
    """The bytes that autograd holds for one micro-batch, beside the weights."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        gathered = [each for each in trainer.model.parameters() if type(each) is nn.Parameter]
        if (storage := tensor.untyped_storage()).data_ptr() not in {each.data_ptr() for each in gathered}:
            storages[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.forward_backward(trainer.batch(1), [(0, True)])
    return sum(storages.values())


def measure(world: World, folder: str, gradients: str) -> list[float]:
    """The loss, the megabytes that a pass keeps, and those by which the first pass raises the process's peak."""
    run = RunFolder(folder)
    recipe = run.recipe.with_values({"parallel.context": world.size, "parallel.shard": "full"})
    with repeatable(world.device("cpu"), 1):
        trainer = Trainer(recipe, run.batches(), world)
        trainer.begin(initial_weights(recipe.model.architecture, 0))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        kept = kept_for_backward(trainer)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        loss = trainer.step().loss
        whole = {name: trainer.whole("gradient", name) for name in trainer.layout.specs}
    if world.is_main:
        save_file(whole, gradients)
    return [loss, kept / 2**20, grown / 2**10]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384)
    length = parser.parse_args().length
    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/run"
        files = {ranks: Path(scratch, f"{ranks}.safetensors") for ranks in (1, 2)}
        settings = SETTINGS | PLAIN | {"run_dir": folder, "data.seq_len": length, "model.context": length}
        api.train("llama-tiny", settings, nproc=1, stop_at=0)
        one, two = (
            launch_workers("validation.context:measure", {"folder": folder, "gradients": str(file)}, range(ranks))
            for ranks, file in files.items()
        )
        theirs, ours = map(load_file, files.values())
    worst = max(float((ours[name] - each).abs().max() / each.abs().max()) for name, each in theirs.items())
    show(
        [f"{length:,} tokens", "one process", "context: 2", "ratio"],
        ["kept for the backward pass, MB", round(one[1]), round(two[1]), two[1] / one[1]],
        ["rise of the peak in a pass, MB", round(one[2]), round(two[2]), two[2] / one[2]],
    )
    print(f"The loss differs by {abs(two[0] / one[0] - 1):.1e}, and a gradient by {worst:.1e} of its largest element.")


if __name__ == "__main__":
    main()
