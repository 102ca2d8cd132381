"""The controls: the pretend GPU refuses what CUDA refuses, and counts what CUDA waits for."""

import threading

import pytest
import torch

pytestmark = pytest.mark.slow

MIXED = {
    "sum": lambda gpu, cpu: gpu + cpu,
    "concatenation": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "foreach": lambda gpu, cpu: torch._foreach_add_([gpu], [cpu]),
    "into a host scalar": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "out on the host": lambda gpu, cpu: torch.sum(gpu, 0, out=cpu[0]),
    "indices into the host": lambda gpu, cpu: cpu[gpu.long()],
    "values from the host": lambda gpu, cpu: gpu.index_put_((gpu.long(),), cpu),
}
WAITS = {
    "item": (1, lambda gpu, cpu: gpu.sum().item()),
    "tolist": (1, lambda gpu, cpu: gpu.tolist()),
    "truth": (1, lambda gpu, cpu: bool(gpu.any())),
    "boolean mask": (1, lambda gpu, cpu: gpu[gpu > 0]),
    "nonzero": (1, lambda gpu, cpu: gpu.nonzero()),
    "blocking upload": (1, lambda gpu, cpu: gpu.copy_(cpu)),
    "tensor from a list": (1, lambda gpu, cpu: torch.tensor([1, 2], device="cuda")),
    "synchronize": (1, lambda gpu, cpu: torch.cuda.synchronize()),
    "pinned upload": (0, lambda gpu, cpu: cpu.pin_memory().to("cuda", non_blocking=True)),
    "host scalar": (0, lambda gpu, cpu: gpu * cpu.sum()),
    "host item": (0, lambda gpu, cpu: cpu.sum().item()),
}


def mix(case):
    MIXED[case](torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.parametrize("case", MIXED)
def test_mixing_devices_raises(on_gpu, case):
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(mix, case)


def waits_of(case):
    from tests.pretend_gpu.counting import Counts

    tensors = torch.ones(3, device="cuda"), torch.ones(3)
    with Counts() as counts:
        WAITS[case][1](*tensors)
    return counts.waits


@pytest.mark.parametrize("case", WAITS)
def test_waits_are_counted_with_their_lines(on_gpu, case):
    assert [line.partition(":")[0] for line in on_gpu(waits_of, case)] == [__file__] * WAITS[case][0]


def gradient_in_a_thread():
    found = []

    def work():
        x = torch.arange(3.0, device="cuda", requires_grad=True)
        x.square().sum().backward()
        found.extend([str(x.grad.device), x.grad.tolist()])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return found


def test_other_threads_and_autograd_have_the_device(on_gpu):
    assert on_gpu(gradient_in_a_thread) == ["cuda:0", [0, 2, 4]]


def draws_repeat(device):
    generator = torch.cuda.default_generators[0] if device == "cuda" else torch.default_generator
    draws = []
    for _ in range(2):
        generator.manual_seed(0)
        draws.append(torch.rand(4, device="cuda").tolist())
    return draws[0] == draws[1]


def test_the_device_has_a_generator_of_its_own(on_gpu):
    assert on_gpu(draws_repeat, "cuda") and not on_gpu(draws_repeat, "cpu")
