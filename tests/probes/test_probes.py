import re
from pathlib import Path

import numpy as np
import pytest
import torch

from ostro import api
from ostro.api import InputError
from ostro.bins import bin_edge
from ostro.config.data import IGNORED
from ostro.config.differences import flatten
from ostro.probes.watch import Tally
from tests.ranks import World
from tests.support import LLAMA, bits, documents, write_jsonl


def measured(name, *tensors):
    tally = Tally()
    for tensor in tensors:
        tally.add("kind", "x", [name], tensor)
    return tally.finish(World())["kind"]["x"][name]


def numpy_counts(values):
    """By bin, on the same edges. A negative value's bin is its size's, plus 1024."""
    edges, values = [bin_edge(index) for index in range(1021)], np.asarray(values, np.float64).ravel()
    sides = {0: values[~np.signbit(values)], 1024: -values[np.signbit(values)]}
    return {
        first + n: int(count)
        for first, side in sides.items()
        for n, count in enumerate(np.histogram(side, edges)[0])
        if count
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_histogram_counts_equal_numpys(dtype):
    x = (torch.randn(300, 50, generator=torch.Generator().manual_seed(0)) ** 5).to(dtype)
    x[0, :5] = torch.tensor([0.0, -0.0, 1.25, -1.25, 1e-40])
    record = measured("histogram", *x.split(70))
    assert dict(zip(record["bins"], record["counts"], strict=True)) == numpy_counts(x.float())


def test_statistics_by_hand():
    parts = torch.tensor([[0.0, 3.0, 1e-6]]), torch.tensor([[0.0, -4.0, 0.0], [0.0, 0.0, 1023.5]])
    whole = torch.cat(parts).double()
    expected = {
        "count": 9,
        "mean": whole.mean(),
        "rms": whole.norm() / 3,
        "norm": whole.norm(),
        "min": -4,
        "max": 1023.5,
    }
    assert measured("moments", *parts) == pytest.approx({key: float(value) for key, value in expected.items()})
    assert measured("units", *parts) == {"dead": 1 / 3, "near_zero": 6 / 9}
    found = measured("range", *parts)
    assert (found["fp16_headroom"], found["fp16_underflow"], found["bf16_underflow"]) == (pytest.approx(6), 1 / 9, 0)


def test_probes_see_what_the_step_saw_and_leave_padding_out(train, tmp_path):
    data = {"data.train": str(write_jsonl(tmp_path / "a.jsonl", documents(2))), "model.init_std": 0.3}
    run = train(
        overrides=LLAMA | data | {"probes": {"every": 2, "micro_batches": 5}, "checkpoint": {"every": 1, "keep": 9}}
    )
    record, batch = next(iter(run.probes)), run.batches().read(run.batches().sequences(2))
    before, after, real, seen = (
        api.load(run.path, step=1).model,
        api.load(run.path, step=2).model,
        batch.targets != IGNORED,
        [],
    )
    assert not real.all()
    block = before.blocks[1]
    block.mlp.activation.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    block.attention.attend.register_forward_hook(
        lambda module, inputs, _: seen.append(module.scores(*inputs[:2], None))
    )
    for rows in torch.from_numpy(batch.inputs).split(2):
        before(rows)
    gates = record["activation"]["blocks.1.mlp.activation"]["histogram"]
    assert dict(zip(gates["bins"], gates["counts"], strict=True)) == numpy_counts(torch.cat(seen[1::2])[real])
    assert sum(record["activation"]["blocks.*.mlp.activation"]["histogram"]["counts"]) == 2 * sum(gates["counts"])
    largest = torch.cat(seen[::2]).transpose(1, 2)[real].max().item()
    assert record["activation"]["blocks.1.attention.attend"]["moments"]["max"] == pytest.approx(largest)
    update = (after.head - before.head).norm().item()
    assert record["update"]["head"]["moments"]["ratio"] == pytest.approx(update / after.head.norm().item(), rel=1e-5)
    norms = [each["moments"]["norm"] for each in record["gradient"].values()]
    assert np.linalg.norm(norms) == pytest.approx(bits(run)[1]["grad_norm"], rel=1e-6)
    moment = run.checkpoints.at(2).source("second_moment")("head", range(301))
    assert record["second_moment"]["head"]["moments"]["max"] == moment.max().item()


def test_probes_change_no_bit_and_agree_across_ranks(train):
    probes = {"every": 2, "validation_every": 3, "micro_batches": 3, "parameters": {"**": ["moments", "histogram"]}}
    settings = {"model.dropout": 0.1, "probes": probes, "parallel.shard": "full"}
    one, two = train("one", settings), train("two", settings | {"parallel.activation_checkpointing": "all"}, 2)
    assert bits(one) == bits(two) == bits(train("off", {"model.dropout": 0.1, "probes.every": 0}))
    assert [(line["step"], line["phase"][0]) for line in one.probes] == [
        (2, "t"),
        (3, "v"),
        (4, "t"),
        (6, "t"),
        (6, "v"),
    ]
    for first, second in zip(map(flatten, one.probes), map(flatten, two.probes), strict=True):
        assert first.keys() == second.keys()
        for key, value in first.items():
            assert second[key] == (pytest.approx(value, rel=1e-9, abs=1e-15) if isinstance(value, float) else value), (
                key
            )


def test_the_guides_example_works(train, tmp_path):
    guide = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    probes = {"every": 6, "plugins": [str(tmp_path / "mine.py")], "parameters": {"embedding.tokens": ["kurtosis"]}}
    run = train(overrides={"probes": probes, "parallel.shard": "full"}, ranks=2)
    table = api.load(run.path).model.embedding.tokens.double()
    expected = (table.pow(4).mean() / table.pow(2).mean() ** 2).item()
    assert run.probes.last()["weight"]["embedding.tokens"]["kurtosis"]["value"] == pytest.approx(expected)


def test_a_pattern_that_matches_nothing_is_refused(train):
    with pytest.raises(InputError, match=r"Did you mean blocks\.\*\.mlp\.up"):
        train(overrides={"probes.activations": {"block.*.mlp.up": ["moments"]}})


def test_a_broken_plugin_is_told_at_the_start(train, tmp_path):
    (tmp_path / "bad.py").write_text("from ostro.probes.statistics import *\nstatistic('bad')(lambda x: {'a': x})")
    with pytest.raises(InputError, match="Sum, Max or Mean"):
        train(overrides={"probes.plugins": [str(tmp_path / "bad.py")]})
