"""The portable arithmetic on a GPU, against a CPU's bits."""

import numpy as np
import pytest
import torch

from ostro.ops.portable import functions, sums
from tests.ops.portable.pinned import PINNED, STEPS, train_all
from tests.ops.portable.test_primitives import FUNCTIONS, awkward, inputs
from tests.support import bits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_the_cpus_bits(name):
    x, function = torch.from_numpy(inputs()).float(), getattr(functions, name)
    np.testing.assert_array_equal(function(x.cuda()).cpu(), function(x))


def test_a_product_has_the_cpus_bits():
    a, b = torch.from_numpy(awkward(1500, 5000, seed=1)), torch.from_numpy(awkward(5000, 1200, seed=2))
    assert torch.equal(sums.matmul(a.cuda(), b.cuda()).cpu(), sums.matmul(a, b))
    assert not torch.equal((a.cuda() @ b.cuda()).cpu(), a @ b)


def test_the_bits_are_those_pinned_on_a_cpu(tmp_path):
    assert train_all(tmp_path, {"runtime.device": "cuda"}, STEPS) == PINNED


def test_a_wider_run_moves_between_a_cpu_and_a_gpu(train):
    wide = {"model.width": 256, "model.heads": 4, "model.context": 640, "data.seq_len": 640, "train.steps": 4}
    wide |= {"model.window": 200, "train.precision": "fp32", "runtime.compile": False}
    portable, on_gpu = wide | {"runtime.arithmetic": "portable"}, {"runtime.device": "cuda"}
    train("moved", portable | on_gpu, stop_at=2)
    assert bits(train("moved", portable)) == bits(train("cpu", portable))
    assert bits(train("native gpu", wide | on_gpu)) != bits(train("native cpu", wide))
