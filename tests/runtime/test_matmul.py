import numpy as np
import pytest
import torch

from ostro.runtime import determinism
from ostro.runtime.determinism import repeatable
from tests.support import bits

SETTINGS = torch.backends.mkldnn.matmul


@pytest.fixture
def bf16_allowed():
    previous, SETTINGS.fp32_precision = SETTINGS.fp32_precision, "bf16"
    yield
    SETTINGS.fp32_precision = previous


@pytest.mark.parametrize("shape", [(17, 33, 65), (512, 256, 1024), (2048, 768, 768), (64, 50257, 64)], ids=str)
def test_products_have_fp32s_accuracy_whatever_the_caller_allowed(bf16_allowed, shape):
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(shape[:2], generator=generator), torch.randn(shape[1:], generator=generator)
    exact = left.double().numpy() @ right.double().numpy()

    def error(a, b):
        return np.linalg.norm((a @ b).numpy() - exact) / np.linalg.norm(exact)

    with repeatable(torch.device("cpu"), 2):
        worst = max(error(a, b) for a in (left, left.T.contiguous().T) for b in (right, right.T.contiguous().T))
        assert worst < 1e-5 < error(left.bfloat16().float(), right)
    assert SETTINGS.fp32_precision == "bf16"


def test_the_check_notices_a_product_in_bf16():
    assert determinism.keeps_every_bit()
    with torch.autocast("cpu", torch.bfloat16):
        assert not determinism.keeps_every_bit()


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"vendor_id": "GenuineIntel", "flags": "avx2 avx512f"},
        {"vendor_id": "AuthenticAMD", "flags": "avx2"},
        {"vendor_id": "AuthenticAMD", "flags": "avx2 avx512f amx_tile"},
    ],
    ids=str,
)
def test_other_cpus_keep_torchs_default(monkeypatch, facts):
    monkeypatch.setattr("ostro.runtime.machine.cpu_info", lambda: facts)
    assert not determinism.onednn_is_faster.__wrapped__()


@pytest.mark.slow
def test_wide_products_on_two_threads_give_one_run(train):
    """The libraries block and thread only products that are larger than those of the other tests."""
    settings = {"model.width": 192, "data.seq_len": 128, "train.steps": 2, "runtime.threads": 2, "optim.name": "muon"}
    settings |= {"train.batch_size": 6}
    alone = train("alone", settings)
    assert bits(train("sharded", settings | {"parallel.shard": "full"}, ranks=2)) == bits(alone)
    assert bits(train("seeded", settings | {"seed": 1})) != bits(alone)
