import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.api import InputError
from ostro.runs.trackers.base import from_probes
from ostro.runtime.world import on_device
from ostro.train.probing import PartGradient, noise_record
from tests.models import load_theirs
from tests.ranks import LaunchOptions, on_ranks, train_as_rank, train_on
from tests.support import LLAMA, RunFolder, bits

PROBED = {"probes": {"every": 1, "noise_scale": True, "noise_scale_parts": 3}, "train.steps": 4, "checkpoint.every": 2}
EXPERTS = LLAMA | {"model.experts": 4, "model.experts_per_token": 2, "model.expert_width": 16}


def estimates(run):
    return [line["gradient_noise"]["model"]["noise_scale"] for line in run.probes if line["phase"] == "train"]


@pytest.fixture(scope="module")
def probed(tiny, tmp_path_factory):
    return train_on(1, tiny, tmp_path_factory.mktemp("noise") / "run", PROBED)


def test_it_is_the_variance_of_the_gradients_that_transformers_gives(probed, tmp_path):
    api.export(probed.path, tmp_path / "theirs", step=2, verify=False)
    model, batches = load_theirs(tmp_path / "theirs"), probed.batches()

    def expected(step):
        inputs, targets, _ = on_device(batches.read(batches.sequences(step)), torch.device("cpu"))
        parts = [slice(0, 2), slice(2, 6), slice(6, 10)]  # five micro-batches in three parts
        losses = [F.cross_entropy(model(inputs[rows]).logits.mT, targets[rows]) for rows in parts]
        by_part = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
        gradients = np.array([np.concatenate([each.flatten() for each in part]) for part in by_part], np.float64)
        counts = [targets[rows].numel() for rows in parts]
        mean = np.average(gradients, 0, counts)
        noise = np.dot(counts, np.square(gradients - mean).sum(1)) / (len(parts) - 1)
        return pytest.approx([mean @ mean - noise / sum(counts), noise], rel=1e-4)

    ours = estimates(probed)[2]
    assert [ours["signal"], ours["noise"]] == expected(3)
    assert [ours["signal"], ours["noise"]] != expected(4)


def test_the_smoothed_estimate_finds_a_known_scale():
    draw, counts, lines = np.random.default_rng(0), np.array([64, 128, 128, 192]), []
    true, deviation = np.full(4000, 0.01), 0.2  # a scale of 400 tokens
    for _ in range(10):
        gradients = true + deviation * draw.standard_normal((4, 4000)) / np.sqrt(counts)[:, None]
        parts = [PartGradient(int(count), np.linalg.norm(each)) for count, each in zip(counts, gradients)]
        lines.append(noise_record(parts, np.linalg.norm(np.average(gradients, 0, counts)), lines))
    assert lines[-1]["gradient_noise"]["model"]["noise_scale"]["smoothed"] == pytest.approx(400, rel=0.05)


def test_noise_that_hides_the_signal_or_is_not_finite_gives_no_scale():
    found = noise_record([PartGradient(8, 1.0)] * 2, 0.1, [])["gradient_noise"]["model"]["noise_scale"]
    assert found["signal"] < 0 and found["latest"] is None and found["smoothed"] is None
    assert noise_record([PartGradient(8, 1.0), PartGradient(8, np.inf)], np.inf, []) == {}


def test_it_changes_no_bit_and_reaches_the_trackers(train, probed):
    assert bits(train(overrides={"train.steps": 4})) == bits(probed)
    scalars = from_probes(probed.probes.last()).scalars
    for key, value in estimates(probed)[-1].items():
        assert scalars[f"gradient_noise/model/noise_scale.{key}"] == value


def in_pieces(world, tiny, folder, settings, launches):
    for stop_at, layout in launches:
        train_as_rank(world, tiny, settings | layout | {"run_dir": str(folder)}, LaunchOptions(stop_at=stop_at))


def test_it_has_the_same_bits_on_other_ranks_and_across_a_resume(tiny, probed, tmp_path):
    settings = PROBED | {"probes.validation_every": 1}
    on_ranks(3, in_pieces, tiny, tmp_path, settings, [(2, {}), (None, {"parallel.shard": "full"})])
    assert estimates(RunFolder(tmp_path)) == estimates(probed)
    assert len({each["smoothed"] for each in estimates(probed)}) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({}, {"parallel.tensor": 2}),
        ({}, {"parallel.pipeline": 2}),
        ({"parallel.reduce": "exact"}, {}),
        ({"parallel.reduce": "native"}, {"parallel.shard": "full"}),
        ({"train.precision": "fp16", "optim.groups": [{"match": "blocks.0.*", "frozen": True}]}, {}),
        (EXPERTS, {"parallel.expert": 2}),
    ],
)
def test_every_layout_gives_it_and_keeps_its_bits(train, settings, layout):
    alone = train("alone", PROBED | settings)
    divided = train("divided", PROBED | settings | layout, ranks=2)
    assert bits(divided) == bits(train("plain", settings | layout | {"train.steps": 4}, ranks=2))
    for ours, theirs in zip(estimates(divided), estimates(alone), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_it_is_refused_where_it_could_give_nothing(train):
    with pytest.raises(InputError, match=r"only one\. Lower train\.micro_batch_size"):
        train(overrides=PROBED | {"train.micro_batch_size": 10})
    with pytest.raises(InputError, match="no effect without `every`"):
        train(overrides={"probes": {"every": 0, "noise_scale": True}})
