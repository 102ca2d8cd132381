"""What Inductor and Triton make of a step's compiled parts for an H100."""

import re
from contextlib import closing

import pytest
import torch

from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World
from ostro.train.trainer import Trainer
from tests.pretend_gpu.scenarios import SCENARIOS

pytestmark = pytest.mark.slow

# Real head sizes and several tiles of keys, so that the kernels are those of real runs.
SIZES = {"model.width": 256, "model.heads": 4, "model.layers": 4, "model.context": 384, "data.seq_len": 384}
AS_ON_A_GPU = {"runtime.device": "cuda", "runtime.compile": True, "train.precision": "bf16"}
COMPILED = [name for name, settings in SCENARIOS.items() if settings.get("runtime.compile", True)]
ATOMIC = re.compile(r"^\s*(?:@!?%\w+\s+)?(?:atom|red)\.", re.MULTILINE)  # PTX's instructions, after any predicate


def with_atomics(graphs):
    return [name for graph in graphs for name, ptx, _ in graph.kernels if ATOMIC.search(ptx)]


def graphs_of_two_steps(folder, settings):
    from tests.pretend_gpu.codegen import building

    run = RunFolder(folder)
    recipe, batches = run.recipe.with_values(settings), run.batches()
    with repeatable(torch.device("cuda", 0), 1), building() as graphs:
        with closing(Trainer(recipe, batches, World())) as trainer:
            for step in (1, 2):
                trainer.backpropagate(step, batches.windows(step))
        return graphs


@pytest.mark.parametrize("scenario", COMPILED)
def test_the_blocks_and_the_loss_build_once_and_have_no_atomics(in_compiler, train, scenario):
    settings = SCENARIOS[scenario]
    # No optimizer is compiled, and Muon needs tensors with values to set itself up.
    run = train(overrides=settings | SIZES | {"train.batch_size": 4, "optim.name": "adamw"}, stop_at=0)
    on_gpu = {key: settings.get(key, value) for key, value in AS_ON_A_GPU.items()}
    graphs = in_compiler(graphs_of_two_steps, run.path, on_gpu)
    # One graph each for all layers, micro-batches and steps.
    assert sorted((graph.function, graph.backward) for graph in graphs) == [
        ("_differentiate", False),
        ("forward", False),
        ("forward", True),
    ]
    assert all(graph.kernels and all(size for _, _, size in graph.kernels) for graph in graphs)
    assert with_atomics(graphs) == []
    if scenario in ("documents", "gemma"):
        assert any("flex_attention_backward" in name for graph in graphs for name, _, _ in graph.kernels)


def graphs_of_a_scatter(*lengths):
    from tests.pretend_gpu.codegen import building

    def scatter(total, places, values):
        return total.index_add(0, places, values)

    with building() as graphs:
        compiled = torch.compile(scatter, dynamic=False)
        for length in lengths:
            values = torch.ones(length, device="cuda:0")
            compiled(torch.zeros(8, device="cuda:0"), values.long(), values)
        return graphs


def test_an_atomic_addition_and_a_recompilation_would_show(in_compiler):
    graphs = in_compiler(graphs_of_a_scatter, 64, 64, 128)
    assert len(graphs) == 2
    assert all(with_atomics([graph]) for graph in graphs)
