from unittest.mock import patch

import pytest
import torch

from ostro import api
from ostro.api import InputError
from ostro.ops import linear
from tests.automodel.recipes import model_of
from tests.ranks import on_ranks, train_as_rank
from tests.support import LLAMA, bits

FP8 = LLAMA | {"train.precision": "fp8", "model.width": 40, "model.init_std": 0.1}


def by_hand(x, kind):
    """Rounded as the formats' paper has it, in fp64, under the least power of two that makes it fit."""
    fraction_bits, least_exponent, largest = {"e4m3": (3, -6, 448), "e5m2": (2, -14, 57344)}[kind]
    unit = 2 ** (x.double().abs().max() / largest).log2().ceil()
    step = 2 ** ((x.double() / unit).abs().log2().floor().clamp(min=least_exponent) - fraction_bits)
    return (x.double() / unit / step).round() * step * unit


@pytest.mark.parametrize("kernel", [linear.fp8_reference, linear.fp8])
@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_a_projection_multiplies_the_rounded_numbers(kernel, size):
    generator = torch.Generator().manual_seed(0)
    x, weight, d_y = (torch.randn(shape, generator=generator).bfloat16() for shape in [(37, 24), (50, 24), (37, 50)])
    x, d_y = (x * size).requires_grad_(), d_y * size
    y = kernel(x, weight.requires_grad_().split([30, 20]), None)
    ours = y, *torch.autograd.grad(y, (x, weight), d_y)

    def products(x, weight, d_y):
        return x @ weight.T, d_y @ weight, d_y.T @ x

    rounded = products(by_hand(x, "e4m3"), by_hand(weight, "e4m3"), by_hand(d_y, "e5m2"))
    for found, expected, wide in zip(ours, rounded, products(x.double(), weight.double(), d_y.double())):
        assert torch.dist(found, expected) < 3e-3 * expected.norm() < torch.dist(found, wide) / 5


@pytest.mark.parametrize("value", [0, torch.inf, torch.nan])
def test_zeros_stay_zeros_and_what_is_not_finite_is_not_hidden(value):
    x = torch.zeros(16, 16, dtype=torch.bfloat16)
    x[3, 3] = value
    y = linear.fp8_reference(x, [torch.ones_like(x)], None)
    assert not y.any() if value == 0 else not y[3].isfinite().any()


def losses(run):
    return [line["loss"] for line in run.metrics]


def test_one_hash_on_1_2_and_3_ranks_and_across_a_resume(train, tmp_path):
    alone, wide = train("alone", FP8), train("bf16", FP8 | {"train.precision": "bf16"})
    train("moved", FP8 | {"parallel.shard": "full", "probes.every": 1, "eval.every": 1}, ranks=2, stop_at=3)
    moved = train("moved", FP8 | {"parallel.activation_checkpointing": "all"}, ranks=3)
    assert bits(moved) == bits(alone) and losses(alone)[0] != losses(wide)[0]
    assert losses(alone) == pytest.approx(losses(wide), rel=0.01)
    assert api.replay(moved.path, 5, nproc=1).reproduced
    assert api.export(moved.path, tmp_path / "export")[0].max_abs_diff < 1e-4


def test_evaluation_is_in_bf16(train):
    still = FP8 | {"train.steps": 1, "optim.lr": 0, "optim.warmup_steps": 0}
    assert list(train("fp8", still).evals) == list(train("bf16", still | {"train.precision": "bf16"}).evals)


OWN = """
@extend.mlp("own")
class Own(nn.Sequential):
    def __init__(self, config):
        super().__init__(nn.Linear(config.width, 48), nn.GELU(), nn.Linear(48, config.width))
"""


def projections_in_fp8(world, recipe, overrides):
    with patch.object(linear._Fp8, "apply", wraps=linear._Fp8.apply) as calls:
        train_as_rank(world, recipe, overrides | {"train.steps": 1, "train.batch_size": 2})
    return calls.call_count


def test_every_projection_takes_it_under_tensor_parallelism_and_in_plug_ins(tiny, plugin, tmp_path):
    divided = FP8 | {"parallel.tensor": 2, "model.kv_heads": 2, "run_dir": str(tmp_path / "divided")}
    assert on_ranks(2, projections_in_fp8, tiny, divided) == [2 * 7] * 2
    own = FP8 | plugin(OWN) | {"model.mlp": "own", "run_dir": str(tmp_path / "own")}
    assert on_ranks(1, projections_in_fp8, tiny, own) == [2 * 6]


def test_a_class_with_no_projection_to_lower_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"no nn\.Linear"):
        api.train(tiny | model_of("gpt2"), {"train.precision": "fp8", "run_dir": tmp_path / "run"}, nproc=1)
