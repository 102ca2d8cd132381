"""Each primitive against NumPy and SciPy in fp64, with its error bound."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from ostro.ops.portable import functions, scalars, sums
from ostro.ops.portable import functions as draws

EPS, TINY, CPU = 2.0**-24, 2.0**-126, torch.device("cpu")
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 1e-39, -1e-39, 1e6, -1e6, 1.0, -1.0, 3e38, -3e38]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def inputs():
    draw = np.random.default_rng(0)
    spread = draw.standard_normal(100_000) * 10.0 ** draw.uniform(-44, 6, 100_000)
    return np.concatenate([SPECIAL, draw.standard_normal(100_000) * 3, draw.uniform(-110, 88, 100_000), spread])


def gelu_tanh(x):
    return x * special.expit(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


# The reference, and the bound: so many times 2^-24 of the result, plus a floor.
FUNCTIONS = {
    "exp": (np.exp, 3, TINY),
    "expm1": (np.expm1, 4, 0),
    "log": (np.log, 1, 0),
    "log1p": (np.log1p, 1, 0),
    "sqrt": (np.sqrt, 1, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2, 0),
    "sin": (np.sin, 1, 0),
    "cos": (np.cos, 1, 0),
    "tanh": (np.tanh, 6, 0),
    "sigmoid": (special.expit, 5, TINY),
    "erf": (special.erf, 8, 0),
    "erfc": (special.erfc, 8, EPS),
    "silu": (lambda x: x * special.expit(x), 5, 100 * TINY),
    "gelu": (lambda x: x * special.ndtr(x), 8, EPS),
    "gelu_tanh": (gelu_tanh, 6, EPS),
}


def assert_within(ours, exact, bound):
    ours, rounded = ours.double().numpy(), exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    excess = np.abs(ours - exact)[finite] / (np.broadcast_to(bound, exact.shape)[finite] + 2.0**-149)
    assert excess.max() <= 1, f"{excess.max()} times the bound, where it is {exact[finite][excess.argmax()]}"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_elementary_function_is_within_its_bound(name):
    reference, units, floor = FUNCTIONS[name]
    x = inputs().astype(np.float32)
    if name in ("sin", "cos"):
        x = x[~((np.abs(x) > 2**29) & np.isfinite(x))]
    if name in ("exp", "expm1"):
        x = x[~((x > 88.37) & (x < 88.73))]  # where they overflow early
    exact = reference(x.astype(np.float64))
    ours = getattr(functions, name)(torch.from_numpy(x))
    assert_within(ours, exact, units * EPS * np.abs(exact) + floor)
    with pytest.raises(AssertionError):  # the control
        assert_within(ours * (1 + 2**-19), exact, units * EPS * np.abs(exact) + floor)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"])
def test_it_has_fp64s_precision_in_fp64(name):
    x = inputs()
    x = x[~((np.abs(x) > 2**29) & np.isfinite(x))]
    ours = getattr(functions, name)(torch.from_numpy(x)).numpy()
    floor = {"sin": 1e-20, "cos": 1e-20, "exp": 2.0**-1022}.get(name, 0)  # exp flushes what is below the normal range
    np.testing.assert_allclose(ours, FUNCTIONS[name][0](x), rtol=2e-15, atol=floor)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 0.25, -1.5])
def test_a_power_is_within_its_bound(exponent):
    x = inputs().astype(np.float32)[::7]
    x = np.concatenate([x[np.abs(x) > 1e-12], np.float32([0, np.inf])])
    exact = x.astype(np.float64) ** exponent
    assert_within(functions.power(torch.from_numpy(x), exponent), exact, 3 * EPS * np.abs(exact) + TINY)


def awkward(*shape, seed):
    """With outliers of 10^6, subnormals, and a row and a column of zeros."""
    draw = np.random.default_rng(seed)
    x = draw.standard_normal(shape) * draw.choice([1, 1e6, 1e-40, 0], shape, p=[0.9, 0.0002, 0.0498, 0.05])
    x[1], x[:, 1], x[2] = 0, 0, x[2].clip(-1, 1) * 1e-40
    return x.astype(np.float32)


@pytest.mark.parametrize("depth", [3, 64, 768, 4096, 9000])
def test_a_product_is_within_its_bound(depth):
    a, b = awkward(40, depth, seed=1), awkward(30, depth, seed=2).T
    ours = sums.matmul(torch.from_numpy(a), torch.from_numpy(b))
    a, b, bits = a.astype(np.float64), b.astype(np.float64), min(sums.factor_bits(min(depth, 4096)))
    exact, size_a, size_b = a @ b, np.abs(a), np.abs(b)
    rounding = size_a.max(1)[:, None] * size_b.sum(0) + size_a.sum(1)[:, None] * size_b.max(0)
    assert bits >= 20
    assert_within(ours, exact, 2.0**-bits * rounding + 3 * EPS * (size_a @ size_b))


def test_a_product_does_not_depend_on_the_order_of_its_terms():
    draw = torch.Generator().manual_seed(0)
    # The worst case for the room in fp64: every term is large, and of one sign.
    a, b = 2 - torch.rand(300, 2048, generator=draw) / 50, 2 - torch.rand(2048, 1100, generator=draw) / 50
    order, (left, right) = torch.randperm(2048, generator=draw), sums.factor_bits(2048)

    def exact(a, b, more=0):
        return sums.on_grid(a, 1, left + more) @ sums.on_grid(b, 0, right + more)

    assert torch.equal(exact(a, b), exact(a[:, order], b[order]))
    assert not torch.equal(exact(a, b, 1), exact(a[:, order], b[order], 1))
    assert torch.equal(sums.product(a, b), exact(a, b).float())  # in pieces


def test_what_is_not_finite_spoils_only_its_own_sums():
    a, b = torch.ones(3, 4), torch.ones(4, 2)
    a[0, 1], a[1, 2] = math.inf, math.nan
    for result in (sums.product(a, b)[:, 0], sums.total(a, [1])[:, 0], sums.running_total(a, 1)[:, -1]):
        np.testing.assert_array_equal(result, [math.inf, math.nan, 4])


@pytest.mark.parametrize("dim", [0, 1])
def test_a_sum_is_within_its_bound_in_any_order(dim):
    x = awkward(1100, 2000, seed=3)
    exact, count = x.astype(np.longdouble).sum(dim).astype(np.float64), x.shape[dim]
    ours = sums.total(torch.from_numpy(x), [dim])
    bound = count * 2.0 ** -sums.room_for(count) * np.abs(x).max(dim).astype(np.float64)
    assert_within(ours.flatten(), exact, bound)
    assert torch.equal(ours, sums.total(torch.from_numpy(x).flip(dim), [dim]))
    assert torch.equal(ours, sums.running_total(torch.from_numpy(x), dim).narrow(dim, -1, 1))
    assert not torch.equal(torch.from_numpy(x).sum(dim), torch.from_numpy(x).flip(dim).sum(dim))


def test_rows_are_added_within_their_bound_in_any_order():
    terms, rows = awkward(500, 40, seed=4), np.random.default_rng(0).integers(0, 9, 500)
    exact = np.zeros((10, 40))
    np.add.at(exact, rows, terms.astype(np.float64))
    ours, reversed_ = (
        sums.add_rows(torch.zeros(10, 40), torch.tensor(rows[::way].copy()), torch.tensor(terms[::way].copy()))
        for way in (1, -1)
    )
    assert_within(ours, exact, EPS * np.abs(exact) + 500 * 2.0**-44 * np.abs(terms).max())
    assert torch.equal(ours, reversed_)


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for the seed 1234567
    assert [value % 2**64 for value in draws.integers(1234567, [3], CPU).tolist()] == published


@pytest.mark.parametrize(("ours", "name"), [("uniform", "uniform"), ("normal", "norm"), ("exponential", "expon")])
def test_draws_have_their_distribution(ours, name):
    values = getattr(draws, ours)(5, [200_000], CPU).numpy()
    assert stats.kstest(values, name).pvalue > 0.01 > stats.kstest(values * 1.03, name).pvalue
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.01


def test_the_functions_of_numbers_agree_with_the_c_librarys():
    for x in np.linspace(0.001, math.pi, 50).tolist():
        assert scalars.cos(x) == pytest.approx(math.cos(x), rel=3e-16, abs=0)
        assert scalars.log(x) == pytest.approx(math.log(x), rel=3e-16, abs=0)
        assert scalars.power(x, 37) == pytest.approx(x**37, rel=1e-14, abs=0)
        assert scalars.norm([x, 2, 1e-30]) == pytest.approx(math.hypot(x, 2))
        assert scalars.interpolate(x, [(1, 5), (2, 7), (3, 0)]) == pytest.approx(np.interp(x, [1, 2, 3], [5, 7, 0]))
