"""Operators under the mode, against torch's own in fp64, and what the mode refuses."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ostro.api import InputError
from ostro.config.architecture import derive_sizes, override
from ostro.config.presets import PRESETS
from ostro.model.attention import Attend
from ostro.ops.attention import Mask, dense_mask
from ostro.ops.cross_entropy import CHUNKED, Head
from ostro.ops.kernels import portable_kernels, use_kernels
from ostro.ops.portable import attention, functions, layers, sums
from ostro.ops.portable.functions import natively
from ostro.ops.portable.mode import portable
from ostro.torch_private import DispatchMode

IDS = torch.tensor([3, 0, 3, 5, 1, 3])
sdpa = F.scaled_dot_product_attention
# Functions of two tensors [6, 8].
CASES = {
    "arithmetic": lambda x, y: torch.add(x, y, alpha=0.3) / 7 - 2 / (y * y + 1) + (1 - x).sub(y, alpha=2),
    "fused": lambda x, y: x.addcmul(x, y, value=0.1).addcdiv(x, y.abs() + 1, value=3).lerp(y, 0.2).lerp(x, y.sigmoid()),
    "in place": lambda x, y: (x * 2).add_(y, alpha=3).div_(5).tanh_().clone().clamp_(min=-0.5),
    "powers": lambda x, y: x**2 + x**3 + (y.abs() + 1) ** 1.7 + 2**x + (y.abs() + 1) ** x + x.exp2(),
    "roots": lambda x, y: (x.abs() + 1).sqrt() + (y * y + 1).rsqrt() + (y * y + 2).reciprocal(),
    "logarithms": lambda x, y: x.exp().log1p() + (y.abs() + 1).log() + (y.abs() + 1).log2() + x.expm1(),
    "waves": lambda x, y: x.sin() * y.cos() + x.erf() + y.erfc(),
    "extremes": lambda x, y: x.maximum(y) + x.amax(1, True) + y.min() + x.max(0).values + x.clamp(-1, 1),
    "gelu": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "gates": lambda x, y: F.silu(x) + y.sigmoid() + x.tanh() + F.mish(y) + F.glu(torch.cat([x, y], 1)),
    "rectifiers": lambda x, y: x.relu() + F.leaky_relu(y) + F.elu(x) + F.selu(y) + F.relu6(x * 4) + F.hardtanh(y),
    "soft": lambda x, y: F.softplus(x, 2) + F.logsigmoid(y) + F.softsign(x),
    "sums": lambda x, y: x.sum() + x.sum(0) + y.mean(-1, keepdim=True) + y.mean() + x.cumsum(1) + x[0, 0].sum(),
    "spread": lambda x, y: x.var(0) + y.std() + torch.var_mean(x, 1, correction=0, keepdim=True)[0],
    "norms": lambda x, y: x.norm() + F.normalize(y) + x.norm(1, 0) + y.norm(torch.inf) + F.cosine_similarity(x, y, 0),
    "softmax": lambda x, y: x.softmax(0) + y.log_softmax(1) + x.logsumexp(1, True),
    "cross-entropy": lambda x, y: F.cross_entropy(x, IDS, ignore_index=0) + F.cross_entropy(y, IDS, reduction="none"),
    "smoothing": lambda x, y: F.cross_entropy(x, IDS, y[0].detach().abs(), label_smoothing=0.1) + F.mse_loss(x, y),
    "products": lambda x, y: torch.addmm(x[0, :6], x, y.T, beta=2, alpha=3) + x @ y[0] + x[0] @ y[1],
    "batches": lambda x, y: torch.einsum("bik,bjk->bij", x.view(2, 3, 8), y.view(2, 3, 8)),
    "linear": lambda x, y: F.linear(x.view(2, 3, 8), y, y[:, 0]) + F.linear(x[0], y),
    "no rows": lambda x, y: F.linear(x[:0], y, y[:, 0]).sum() + x[:0].softmax(1).sum() + x,
    "layer norm": lambda x, y: F.layer_norm(x, [8], y[0], y[1]) + F.layer_norm(y, [6, 8]),
    "rms norm": lambda x, y: F.rms_norm(x, [8], y[0], 1e-5) + F.rms_norm(y, [8], eps=1e-6),
    "convolution": lambda x, y: F.conv1d(x.view(2, 4, 6), y.view(8, 2, 3), y[0], 2, 3, 2, 2),
    "depthwise": lambda x, y: F.conv1d(x, y[:, None, :3], padding=2, groups=6),
    "embedding": lambda x, y: F.embedding(IDS.view(2, 3), x, padding_idx=5),
    "indexing": lambda x, y: x[IDS] + y.index_select(0, IDS) + x[:, IDS][:, :1] + x[IDS, IDS, None] + x[x > 0].sum(),
    "adding at": lambda x, y: x.index_add(0, IDS, y, alpha=2) + x.index_add(1, IDS, y[:, :6]),
    "scattering": lambda x, y: x.scatter_add(0, IDS[:, None].expand(6, 8), y) + x.gather(1, IDS.expand(6, 6)).sum(),
    "choosing": lambda x, y: x.topk(2).values + y.sort(1, descending=True).values[:, :2],
    "moving": lambda x, y: F.pad(x, (1, 0))[:, 1:] + y.roll(1, 0).flip(1).tril() + x[:3].repeat_interleave(2, 0),
    "ranges": lambda x, y: x * torch.arange(0, 2, 0.25) + y * torch.linspace(-1, 2, 8) + F.one_hot(IDS, 8),
    "attention": lambda x, y: sdpa(x.view(1, 2, 6, 4), y[:, :4][None, None], y[:, 4:][None, None], is_causal=True),
    "grouped": lambda x, y: sdpa(x.view(1, 4, 3, 4), *y.view(2, 1, 2, 3, 4), enable_gqa=True, scale=0.7),
    "masked": lambda x, y: sdpa(x, y, y, IDS[:, None] > IDS) + sdpa(x, y, x, y[:, :6].detach()),
}


def with_gradients(function, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    slopes = (torch.arange(output.numel()) % 5 - 1.5).view(output.shape).to(output.dtype)
    gradients = torch.autograd.grad(output, leaves, slopes, allow_unused=True, materialize_grads=True)
    return [output.detach(), *gradients]


def assert_close(ours, theirs, bound=1e-5):
    for own, exact in zip(ours, theirs, strict=True):
        assert (own.dtype, own.shape) == (torch.float32, exact.shape)
        assert (own - exact).norm() <= bound * exact.norm()


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("case", CASES)
def test_an_operator_and_its_gradient_are_torchs(case):
    tensors = random(2, 6, 8)
    with portable():
        ours = with_gradients(CASES[case], *tensors)
    assert_close(ours, with_gradients(CASES[case], *tensors.double()))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "Adafactor", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop"]
)
def test_an_optimizer_of_torchs_takes_its_usual_steps(name, foreach):
    start, slopes = random(4, 3), random(8, 4, 3, seed=1)

    def moved():
        weight = nn.Parameter(start.clone())
        optimizer = getattr(torch.optim, name)([weight], lr=0.1, weight_decay=0.1, foreach=foreach)
        for weight.grad in slopes.clone():
            optimizer.step()
        return [weight.detach() - start]

    with portable():
        ours = moved()
    assert_close(ours, moved(), 1e-4)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.atan(), "operator atan"),
        (lambda x: x.cumprod(0), "operator cumprod"),
        (lambda x: torch.fft.rfft(x), "operator _fft_r2c"),
        (lambda x: F.conv2d(x[None], x[None, None]), "operator convolution"),
        (lambda x: x.bfloat16() * 0.1, "mul in torch.bfloat16"),
        (lambda x: x.double() @ x.double(), "matrix product in torch.float64"),
        (lambda x: torch._foreach_atan([x]), "operator atan"),
        (lambda x: x.clone().cauchy_(), "operator cauchy"),
        (lambda x: x.requires_grad_().unfold(0, 2, 1).sum().backward(), "operator unfold_backward"),
    ],
)
def test_an_operator_without_a_portable_form_is_refused_by_name(function, named):
    with portable(), pytest.raises(InputError, match=f"{named} has no portable form"):
        function(torch.ones(3, 3))
    function(torch.ones(3, 3))


def test_torch_is_itself_again_afterwards_and_other_modes_stay():
    x = random(64, 64)
    before = F.linear(x, x), x.exp()
    with FlopCounterMode(display=False) as counter, portable():
        assert not torch.equal(F.linear(x, x), before[0])
        assert not torch.equal(x.exp(), before[1])
        with natively():
            assert torch.equal(x.exp(), before[1])
    assert counter.get_total_flops() == 2 * 64**3
    assert torch.equal(F.linear(x, x), before[0])


def test_the_mode_does_not_import_the_compiler():
    program = "import sys, torch\nfrom ostro.ops.portable.mode import portable\n"
    program += "with portable(): torch.ones(2).exp()\nsys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_draws_follow_the_seed_and_survive_recomputation():
    def drawn(seed):
        torch.manual_seed(seed)
        layer, x = nn.Linear(300, 100), torch.ones(100, 100)
        others = torch.randn_like(x), torch.rand(100, 100), torch.randint(3, 6, (100, 100)), x.clone().bernoulli_(0.2)
        return [layer.weight.detach(), F.dropout(x, 0.25), *others, torch.multinomial(x[0, :2].cumsum(0), 999, True)]

    with portable():
        first, again, other = drawn(1), drawn(1), drawn(2)
        order = torch.randperm(50)
        torch.manual_seed(0)
        plain = with_gradients(F.dropout, torch.ones(40))
        torch.manual_seed(0)
        recomputed = with_gradients(lambda x: checkpoint(F.dropout, x, use_reentrant=False), torch.ones(40))
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, other))
    assert all(map(torch.equal, plain, recomputed))
    assert order.tolist() != sorted(order.tolist()) == list(range(50))
    moments = [(0, 1 / 30), (1, 3**-0.5), (0, 1), (0.5, 12**-0.5), (4, (2 / 3) ** 0.5), (0.2, 0.4), (2 / 3, 2**0.5 / 3)]
    for values, (mean, deviation) in zip(first, moments, strict=True):
        assert values.float().mean() == pytest.approx(mean, abs=4 * deviation / values.numel() ** 0.5)
        assert values.float().std() == pytest.approx(deviation, rel=0.05)


def attend(**changes):
    shape = {"layers": 1, "width": 32, "heads": 4, "kv_heads": 2, "vocab_size": 9}
    return Attend(derive_sizes(override(PRESETS["llama-2-7b"], shape | changes)))


QKV = random(2, 300, 4, 8), random(2, 300, 2, 8, seed=1), random(2, 300, 2, 8, seed=2)
FIRST = torch.stack([(torch.arange(300) - 70).clamp(min=0), torch.arange(300) // 140 * 140])


@pytest.mark.parametrize("cap", [None, 2.0])
def test_attention_has_the_same_bits_under_any_form_of_its_mask_and_any_tiles(cap, monkeypatch):
    module, flags = attend(attention_cap=cap), dense_mask(FIRST, 300)
    native = with_gradients(lambda *qkv: module(*qkv, flags), *QKV)
    with portable():
        use_kernels(module, portable_kernels())
        ours = with_gradients(lambda *qkv: module(*qkv, flags), *QKV)
        monkeypatch.setitem(attention.SCORES, "cpu", 1)
        blocked = with_gradients(lambda *qkv: module(*qkv, Mask(FIRST, 300)), *QKV)
    assert_close(ours, native)
    assert all(map(torch.equal, ours, blocked))
    assert not any(map(torch.equal, ours, native))


def test_attentions_dropout_has_its_rate_and_its_gradient():
    q, k, identity = random(1, 2, 150, 8), random(1, 2, 150, 8, seed=1), torch.eye(150).expand(1, 2, -1, -1)
    with portable():
        torch.manual_seed(0)
        ours = with_gradients(lambda *qkv: sdpa(*qkv, dropout_p=0.25), q, k, identity)
    kept = ours[0] != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    assert (kept[0, 0] == kept[0, 1]).float().mean() == pytest.approx(0.625, abs=0.02)
    theirs = with_gradients(lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75 @ v, q, k, identity)
    assert_close(ours, theirs)


def test_attention_holds_nothing_that_is_quadratic_in_the_length():
    def largest(length):
        sizes, tensors = [], random(3, 1, 1, length, 4)

        class Sizes(DispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **kwargs or {})
                sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        with Sizes(), portable():
            with_gradients(lambda *qkv: sdpa(*qkv, is_causal=True), *tensors)
        return max(sizes)

    assert largest(1024) == 2 * largest(512) == 128 * 1024


@pytest.mark.parametrize(("cap", "z_loss", "spread"), [(None, 0.0, 0.02), (None, 0.01, 1.0), (3.0, 0.0, 0.5)])
def test_the_head_is_torchs_cross_entropy_on_a_large_vocabulary(cap, z_loss, spread, monkeypatch):
    x, weight = random(1, 24, 16), random(50257, 16, seed=1) * spread
    targets = torch.arange(24)[None] * 2000
    targets[0, :6], targets[0, 7] = (x[0, :6] @ weight.T).argmax(1), -100

    def theirs(x, weight):
        logits = x[0] @ weight.T if cap is None else cap * (x[0] @ weight.T / cap).tanh()
        extra = z_loss * logits.logsumexp(1).square() * (targets[0] >= 0)
        return (F.cross_entropy(logits, targets[0], reduction="none") + extra).sum() / 23

    settings = Head(torch.float32, cap, scale=1 / 23, z_loss=z_loss)

    def loss(x, weight):
        return layers.CROSS_ENTROPY.loss(x[0], weight, targets[0], settings)[0]

    monkeypatch.setattr(layers, "TOKENS", 16)
    with portable():
        ours, (each, hits) = with_gradients(loss, x, weight), layers.CROSS_ENTROPY.score(x, weight, targets, settings)
        monkeypatch.setitem(layers.TILE, "cpu", 2**16)
        monkeypatch.setattr(functions, "CPU_TILE", 2**30)
        monkeypatch.setattr(sums, "CPU_PIECE", 2**30)
        whole = with_gradients(loss, x, weight)
    assert_close(ours, with_gradients(theirs, x.double(), weight.double()))
    assert all(map(torch.equal, ours, whole))
    native = CHUNKED.score(x, weight, targets, settings)
    assert_close([each], native[:1])
    assert hits.tolist() == native[1].tolist() == [[True] * 6 + [False] * 18]
