"""Whole runs on the pretend GPU, where any operator that mixes devices raises."""

from functools import cache
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch

from ostro import api
from ostro.config.recipe import OPERATIONS
from tests.pretend_gpu.scenarios import SCENARIOS
from tests.ranks import LaunchOptions, Trainer, on_ranks, train_as_rank
from tests.support import RunFolder, bits

pytestmark = pytest.mark.slow

# The device, the precision and the compiler are left to `auto`. Flex attention needs heads of 16.
COMMON = {"runtime.device": "auto", "model.width": 32, "train.steps": 4, "train.batch_size": 6}
SHARDED = [("gpt2", "none"), ("muon", "none"), ("documents", "optimizer"), ("gpt2", "full"), ("muon", "full")]
WATCHED = {"probes.every": 1, "eval.every": 1, "checkpoint.every": 1}
every_scenario = pytest.mark.parametrize("scenario", SCENARIOS)


def train_counting(world, recipe, overrides, stop_at):
    """The lines at which this rank waited between the start of one step and the start of the next."""
    from tests.pretend_gpu.counting import Counts

    starts, step = [], Trainer.next_batch

    def marked_step(trainer):
        starts.append(len(counts.waits))
        return step(trainer)

    with Counts() as counts, patch.object(Trainer, "next_batch", marked_step):
        train_as_rank(world, recipe, overrides, LaunchOptions(stop_at=stop_at))
    return [counts.waits[start:end] for start, end in pairwise(starts)]


def train_with_an_added_item(world, *arguments):
    backward = torch.Tensor.backward
    with patch.object(torch.Tensor, "backward", lambda loss: (loss.item(), backward(loss))):
        return train_counting(world, *arguments)


@pytest.fixture(scope="module")
def train_on_gpu(on_gpu, tiny, tmp_path_factory):
    """Returns the run's folder, with each rank's `waits` in each step."""

    def train(scenario, changes=None, ranks=1, stop_at=None, folder=None, job=train_counting):
        folder = folder or tmp_path_factory.mktemp(scenario) / "run"
        overrides = COMMON | SCENARIOS[scenario] | (changes or {}) | {"run_dir": str(folder)}
        waits = on_gpu(on_ranks, ranks, job, tiny, overrides, stop_at)
        run = RunFolder(folder)
        run.waits = waits
        assert run.recipe.runtime.device == "cuda"
        return run

    return train


@pytest.fixture(scope="module")
def whole(train_on_gpu):
    """Each scenario's unbroken run on one rank, trained once."""
    return cache(train_on_gpu)


def losses(run):
    return [line["loss"] for line in run.metrics]


def test_auto_chooses_bf16_and_the_compiler(whole):
    recipe = whole("gpt2").recipe
    assert recipe.train.precision == "bf16" and recipe.runtime.compile is True
    tuned = {"attention": "flex", "linear": "fp8", "grouped_matmul": "loop"}
    assert whole("fp8").recipe.runtime.kernels == dict.fromkeys(OPERATIONS, "compiled") | tuned


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "fp16"])  # all are compared in fp32
def test_training_follows_the_cpus(train_on_gpu, train, scenario):
    settings = {"train.precision": "fp32", "model.dropout": 0, "model.init_std": 0.2, "optim.lr": 1e-3}
    ours = train_on_gpu(scenario, settings)
    on_cpu = COMMON | SCENARIOS[scenario] | settings | {"runtime.device": "cpu"}
    assert losses(ours) == pytest.approx(losses(train("cpu", on_cpu)), rel=1e-4)
    assert losses(ours) != pytest.approx(losses(train("idle", on_cpu | {"optim.lr": 1e-9})), rel=1e-4)


@every_scenario
def test_a_step_waits_for_the_gpu_only_for_the_guard_and_the_fingerprint(whole, scenario):
    (steps,) = whole(scenario).waits
    assert [len(waits) for waits in steps[1:]] == [2, 2], steps  # the first step also sends constants


def test_an_added_wait_is_counted(train_on_gpu):
    (steps,) = train_on_gpu("gpt2", job=train_with_an_added_item).waits
    assert [len(waits) for waits in steps[1:]] == [2 + 3, 2 + 3]  # one for each micro-batch


@every_scenario
def test_a_run_with_probes_and_evaluations_resumes_with_the_same_bits(train_on_gpu, whole, scenario):
    stopped = train_on_gpu(scenario, WATCHED, stop_at=2)
    assert len(bits(stopped)) == 2
    resumed = train_on_gpu(scenario, WATCHED | {"parallel.activation_checkpointing": "all"}, folder=stopped.path)
    assert bits(resumed) == bits(whole(scenario)) != bits(train_on_gpu(scenario, {"seed": 1}))
    assert {line["step"] for line in resumed.probes} >= {1, 2, 3, 4} <= {line["step"] for line in resumed.evals}


def train_in_small_stacks(world, *arguments):
    with patch("ostro.ops.update.MIN_GPU_STACK", 1):
        return train_counting(world, *arguments)


def test_the_bits_do_not_depend_on_how_parameters_are_stacked(train_on_gpu, whole):
    """A tiny model's tensors of one shape fit in one stack, where a real model's are cut."""
    assert bits(train_on_gpu("gpt2", job=train_in_small_stacks)) == bits(whole("gpt2"))


def use(run, text):
    loss = api.evaluate(run, "perplexity", text, limit=5, nproc=1)["loss"]
    return api.load(run).device.type, loss, api.generate(run, "the cat", max_tokens=8)


@every_scenario
def test_evaluation_and_generation_agree_with_the_cpus(on_gpu, whole, corpus, scenario):
    _, loss, text = use(whole(scenario).path, corpus)
    assert text and on_gpu(use, whole(scenario).path, corpus) == ("cuda", pytest.approx(loss, rel=1e-5), text)


def replays(run):
    return api.replay(run, 3, nproc=1).reproduced


@every_scenario
def test_a_step_replays(on_gpu, whole, scenario):
    assert on_gpu(replays, whole(scenario).path)


@pytest.mark.parametrize(("scenario", "shard"), SHARDED)
def test_two_ranks_give_the_bits_of_one_and_wait_as_seldom(train_on_gpu, whole, scenario, shard):
    together = train_on_gpu(scenario, {"parallel.shard": shard}, ranks=2)
    assert bits(together) == bits(whole(scenario)) and list(together.evals) == list(whole(scenario).evals)
    for steps in together.waits:
        assert [len(waits) for waits in steps[1:]] == [2, 2], steps


@pytest.mark.parametrize("shard", ["none", "full"])
def test_two_ranks_resume_the_run_of_one_and_probe_it(train_on_gpu, whole, shard):
    stopped = train_on_gpu("gemma", WATCHED, stop_at=2)
    resumed = train_on_gpu("gemma", WATCHED | {"parallel.shard": shard}, ranks=2, folder=stopped.path)
    assert bits(resumed) == bits(whole("gemma"))
    assert {line["step"] for line in resumed.probes} >= {3, 4}
