"""The devices and the collectives. Faults are planted in real ranks; speed is judged on given figures."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ostro import api
from ostro.tools.doctor import examination
from ostro.tools.doctor import examination as devices
from ostro.tools.doctor.checks import RankInfo
from ostro.tools.doctor.examination import (
    Measurement,
    check_agreement,
    check_arithmetic,
    check_hardware,
    check_setup,
    check_speed,
)
from tests.ranks import on_ranks

MATMULS = (torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)


class Fault(TorchFunctionMode):
    """Damages what some of torch's functions give, as faulty hardware would."""

    def __init__(self, functions, damage):
        super().__init__()
        self.functions, self.damage, self.calls = functions, damage, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in self.functions:
            self.calls += 1
            target = result if isinstance(result, torch.Tensor) else args[0]
            target = target[-1] if isinstance(target, list) else target
            if target.dtype == torch.float32 and target.numel() > 1:  # the ranks' own messages get through
                self.damage(target.detach(), self.calls)
        return result


def flip_last_bit(tensor, calls):
    tensor.view(-1)[-1:].view(torch.int32).bitwise_xor_(1)


def flip_once(tensor, calls):
    if calls == 3:
        flip_last_bit(tensor, calls)


def round_to_half(tensor, calls):
    tensor.copy_(tensor.half())


FAULTS = {
    "none": ((), None),
    "always one bit": (MATMULS, flip_last_bit),
    "once one bit": (MATMULS, flip_once),
    "low precision": (MATMULS, round_to_half),
    "another GELU": ((torch.nn.functional.gelu,), flip_last_bit),
    "all-reduce": ((dist.all_reduce,), flip_last_bit),
    "all-to-all": ((dist.all_to_all_single,), flip_last_bit),
    "all-gather": ((dist.all_gather,), flip_last_bit),
}


def under_each_fault(world):
    devices.MATMUL_SECONDS = 0
    devices.MATMUL_SIZE["cpu"] = 64
    examination.ELEMENTS["cpu"] = 1000
    recipe = api.load_recipe({"runtime": {"device": "cpu", "threads": 1}, "train": {"precision": "fp32"}})
    found = {}
    for name, fault in FAULTS.items():
        with Fault(*fault) if world.rank == 1 else nullcontext():
            found[name] = {check.name: check for check in check_hardware(world, recipe) if check.name != "matmul speed"}
    return found


@pytest.fixture(scope="module")
def found():
    return on_ranks(3, under_each_fault)[0]


@pytest.mark.parametrize(
    ("fault", "failing", "words"),
    [
        ("always one bit", ["agreement"], "from matmul on rank 1 ("),
        ("once one bit", ["arithmetic"], "when repeated on rank 1 ("),
        ("low precision", ["arithmetic", "agreement"], "epsilon on rank 1 ("),
        ("another GELU", ["agreement"], "from GELU on rank 1 ("),
        *((name, [name], "4 wrong number(s) on rank 1 (") for name in ("all-reduce", "all-to-all", "all-gather")),
    ],
)
def test_a_fault_of_one_rank_fails_its_own_check_and_the_rank_is_named(found, fault, failing, words):
    assert {check.status for check in found["none"].values()} == {"passed"}
    failed = [check for check in found[fault].values() if check.status != "passed"]
    assert [(check.name, check.status, check.ranks) for check in failed] == [(name, "failed", [1]) for name in failing]
    assert words in failed[0].measured and failed[0].advice


def ranks_on(device, count, shared=False):
    return [RankInfo(rank, f"node{rank}", device, "X", {"torch": "2"}, shared) for rank in range(count)]


@pytest.mark.parametrize(
    ("device", "shared", "flops", "status", "slow"),
    [
        ("cuda:0", False, [100, 95, 104, 90], "passed", []),
        ("cuda:0", False, [100, 95, 60, 99], "warning", [2]),
        ("cuda:0", False, [100, 25], "failed", [1]),
        ("cuda:0", True, [100, 25], "warning", [1]),
        ("cpu", False, [25, 100], "warning", [0]),
        ("cpu", False, [5, 100, 100], "failed", [0]),
    ],
)
def test_a_slow_rank_is_named_and_fails_only_if_it_is_gross(device, shared, flops, status, slow):
    check = check_speed(ranks_on(device, len(flops), shared), [each * 1e12 for each in flops], "bf16")
    assert (check.status, check.ranks) == (status, slow)
    assert all(f"{flops[rank]}.0 TFLOP/s on rank {rank} (node{rank}, {device})" in check.measured for rank in slow)


def test_of_two_ranks_that_disagree_neither_is_cleared_and_one_rank_agrees_with_nothing():
    results = [Measurement(1, 1, True, {"matmul": digest}) for digest in "ab"]
    check = check_agreement(ranks_on("cpu", 2), results)
    assert (check.status, check.ranks) == ("failed", [0, 1]) and "no majority" in check.measured
    assert check_agreement(ranks_on("cpu", 1), results[:1]).status == "skipped"


def test_a_matmul_that_gives_nan_is_wrong():
    assert check_arithmetic(ranks_on("cpu", 1), [Measurement(1, float("nan"), True, {})]).status == "failed"


def test_a_rank_with_other_versions_is_named():
    ranks = ranks_on("cpu", 3)
    check = check_setup([*ranks[:2], replace(ranks[2], versions={"torch": "3"})])
    assert (check.status, check.ranks) == ("warning", [2]) and "rank 2 (node2, cpu): X, torch 3" in check.measured
