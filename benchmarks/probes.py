"""What gate histograms add to an evaluation pass, and what the default probes and guard add to training."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import show
from ostro import api
from ostro.config.recipe import ProbesSection
from ostro.data.batches import Batch
from ostro.model.weights import initial_weights
from ostro.probes.watch import Probes
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World
from ostro.train.inspection import probed
from ostro.train.process import open_trainer
from ostro.train.state import GuardState


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def histograms(rounds: int = 7) -> None:
    scorer = api.load("HuggingFaceTB/SmolLM2-135M")
    ids = torch.tensor([scorer.tokenizer.encode(Path(tempfile.__file__).read_text())[:1025]]).numpy()
    batch = Batch(ids[:, :-1], ids[:, 1:], None)
    settings = ProbesSection(activations={"blocks.*.mlp.activation": ["histogram"]}, gradients={}, parameters={})
    probes = Probes(scorer.model, settings, World())

    def plain() -> None:
        scorer.score_batches("plain", [1], lambda _: batch)

    def watched() -> None:
        with probes.attached() as watcher:
            scorer.score_batches("watched", [1], lambda _: batch, watcher)
        probes.collect()

    with repeatable(scorer.device, torch.get_num_threads()):
        plain()
        pairs = [(seconds(plain), seconds(watched)) for _ in range(rounds)]
    bare, extra = median(one for one, _ in pairs), median(other / one - 1 for one, other in pairs)
    show(["SmolLM2-135M, 1024 tokens", "seconds", "gate histograms add"], ["evaluation pass", bare, f"{extra:.1%}"])


def defaults(rounds: int = 15) -> None:
    """A probed step and a plain one in turn. The extra time is spread over the steps between two probes."""
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(api.train("llama-tiny", {"run_dir": f"{scratch}/run"}, nproc=1, stop_at=0).run_dir)
        with open_trainer(run.recipe, run.batches(), World()) as trainer:
            trainer.begin(initial_weights(run.recipe.model.architecture, 0))
            probes = Probes(trainer.model, run.recipe.probes, World())

            def probed_step() -> None:
                with probed(trainer, probes, trainer.state.step + 1):
                    trainer.step()
                probes.collect()

            pairs = [(seconds(trainer.step), seconds(probed_step)) for _ in range(rounds)]
            state = GuardState()
            judging = seconds(lambda: [trainer.guard.judge(state, step, 3.0, 1.0) for step in range(2, 1002)]) / 1000
    step = median(one for one, _ in pairs)
    every = ProbesSection().every
    assert isinstance(every, int)
    probing = median(other - one for one, other in pairs) / every
    rows = [
        [name, cost, f"{cost / step:.2%}"] for name, cost in (("step", step), ("probes", probing), ("guard", judging))
    ]
    show(["llama-tiny", "seconds a step", "share"], *rows)


if __name__ == "__main__":
    histograms()
    defaults()
