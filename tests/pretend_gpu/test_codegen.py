"""What Inductor and Triton make of a step's compiled parts for an H100."""

import re
from collections import Counter
from contextlib import closing

import pytest
import torch

from ostro.ops import gradient_sum, update
from ostro.ops.compiling import call_for_any_rows
from ostro.runtime.determinism import repeatable
from ostro.setup.tuning import local_hardware, with_plan
from tests.pretend_gpu.scenarios import SCENARIOS
from tests.ranks import Trainer, World
from tests.support import LLAMA, RunFolder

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
    recipe = run.recipe.with_values(settings)
    recipe, batches = with_plan(recipe, local_hardware(recipe)), run.batches()
    with repeatable(torch.device("cuda", 0), 1), building() as graphs:
        with closing(Trainer(recipe, batches, World())) as trainer:
            for step in (1, 2):
                trainer.forward_backward(trainer.batch(step))
        return graphs


MIXTURE = LLAMA | {"model.experts": 4, "model.expert_width": 64, "parallel.reduce": "exact"}


@pytest.mark.parametrize("scenario", [*COMPILED, "mixture"])
def test_a_steps_compiled_parts_build_once_and_have_no_atomics(in_compiler, train, scenario):
    settings = SCENARIOS.get(scenario, MIXTURE)
    # Muon needs tensors with values to set itself up.
    plain = {"train.batch_size": 4, "optim.name": "adamw", "runtime.compile": False}
    run = train(overrides=settings | SIZES | plain, stop_at=0)
    on_gpu = {key: settings.get(key, value) for key, value in AS_ON_A_GPU.items()}
    graphs = in_compiler(graphs_of_two_steps, run.path, on_gpu)
    # One graph each for all layers, micro-batches and steps. A mixture's block is cut around its experts.
    expected = {"forward": 2, "_differentiate": 1}
    expected |= {"forward": 6, "_weighted": 2, "_sum_rows": 1} if scenario == "mixture" else {}
    assert Counter(graph.function for graph in graphs if graph.function != "_add_with_row_peaks") == expected
    kernels = [kernel for graph in graphs for kernel in graph.kernels]
    assert all(size for _, _, size in kernels) and with_atomics(graphs) == []
    assert not any(graph.timed for graph in graphs)
    assert any("flex_attention_backward" in name for name, _, _ in kernels) == (scenario != "gpt2")


def graphs_of_sums_and_updates():
    from tests.pretend_gpu.codegen import GRAPHS

    GRAPHS.clear()
    torch.compiler.reset()
    with repeatable(torch.device("cuda", 0), 1):
        for number, shape in enumerate([(768, 3072), (50257, 768), (1, 768)], 1):
            weight, gradient, first, second = (torch.empty(shape, device="meta") for _ in range(4))
            gradient_sum.COMPILED.add_and_find_peaks([weight.flatten().long()], [gradient.bfloat16()], 2.0**48)
            update.Compiled.row_norms(gradient)
            slot = update.Slot(weight, first, second, weight.bfloat16(), (1.0, 0.1))
            update.Compiled([slot]).adamw([gradient], update.AdamStep(number, 1e-3, 0.5, (0.9, 0.95), 1e-8))
    return GRAPHS


def test_the_exact_sum_is_one_kernel_and_the_update_two_for_each_width(in_compiler):
    graphs = in_compiler(graphs_of_sums_and_updates)
    expected = [("_add_with_row_peaks", 1), ("_row_norms", 1), ("_adamw", 1)]
    assert [(graph.function, len(graph.kernels)) for graph in graphs] == 2 * expected and with_atomics(graphs) == []
    assert not any(graph.timed or "fma." in ptx for graph in graphs for _, ptx, _ in graph.kernels)


def graphs_of_a_moving_average(is_ours):
    from tests.pretend_gpu.codegen import GRAPHS

    def average(old, new, rates):
        return old * rates[0] + new * rates[1]

    GRAPHS.clear()
    torch.compiler.reset()
    with repeatable(torch.device("cuda", 0), 1):
        inputs = [torch.empty(shape, device="meta") for shape in ((4096, 256), (4096, 256), 2)]
        call_for_any_rows(average, *inputs) if is_ours else torch.compile(average)(*inputs)
    return GRAPHS


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_torchs_own_settings_time_a_kernel_and_fuse_its_products(in_compiler, is_ours):
    (graph,) = in_compiler(graphs_of_a_moving_average, is_ours)
    assert bool(graph.timed) == ("fma." in graph.kernels[0][1]) == (not is_ours)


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
