"""The portable form of each of aten's operators, by its name without the underscore of an in-place variant.

A form returns a new tensor, which the mode copies where it belongs. All of this runs on torch's own kernels.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostro.ops.portable import functions, scalars
from ostro.ops.portable.functions import divide, exp, log, moved, reciprocal, refusal, sigmoid, sqrt
from ostro.ops.portable.layers import require_fp32
from ostro.ops.portable.sums import add_rows, matmul, narrowed, running_total, total

aten = torch.ops.aten
Dims = int | Sequence[int] | None

# These move, choose or count values, in any type. So does every operator that returns a view.
MOVES = frozenset(
    """
    _assert_async _assert_scalar _assert_tensor_metadata _chunk_cat _foreach_copy _foreach_zero _is_all_true
    _is_any_true _local_scalar_dense _pin_memory _to_copy _unique2 _unsafe_view abs all allclose any argmax argmin
    as_strided bucketize cat clone constant_pad_nd copy count_nonzero cummax cummin detach diag_embed diagonal_backward
    embedding empty empty_like empty_strided eq equal eye fill flip full full_like gather ge gt index index_copy
    index_fill index_select is_pinned is_same_size isin isinf isnan isneginf isposinf le lift_fresh_copy logical_and
    logical_not logical_or logical_xor lt masked_fill masked_scatter masked_scatter_backward masked_select nan_to_num ne
    neg new_empty new_empty_strided new_full new_ones new_zeros nonzero ones ones_like record_stream repeat
    repeat_interleave resize roll scalar_tensor searchsorted select_backward select_scatter set slice_backward
    slice_scatter split_with_sizes_copy squeeze stack t threshold_backward transpose tril tril_indices triu
    triu_indices unique_consecutive unsafe_split unsafe_split_with_sizes unsqueeze where zero zeros zeros_like
    """.split()  # noqa: SIM905
)
# IEEE 754 fixes their results, in fp32 and fp64.
SINGLE_OPERATIONS = frozenset({"mul", "ceil", "floor", "trunc", "frexp", "sign", "sgn", "threshold"})
# These are exact on integers, whatever they are on floats.
ON_INTEGERS = frozenset(
    """
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__ add amax amin aminmax
    arange bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor clamp
    clamp_max clamp_min cumprod cumsum floor_divide fmod index_add index_put max maximum min minimum pow prod remainder
    rsub scatter scatter_add scatter_reduce sub sum
    """.split()  # noqa: SIM905
)


def _times(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _div(x: Tensor, by: Tensor | float, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return divide(x, by)
    if torch.result_type(x, by).is_floating_point:
        raise refusal("A rounding division of floats")
    return torch.div(x, by, rounding_mode=rounding_mode)


def _round(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals:
        raise refusal("round with decimals")
    return x.round()


def _extreme(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a minimum or maximum so that it never returns -0, since kernels differ on whether 0 or -0 is the larger."""

    def with_one_zero(*args: Any, **kwargs: Any) -> Any:
        found = operator(*args, **kwargs)
        for values in [found] if isinstance(found, Tensor) else found:
            if values.is_floating_point():
                values.add_(0.0)
        return found

    return with_one_zero


def _lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    gap = end - start
    if isinstance(weight, Tensor):
        return torch.where(weight < 0.5, start + gap * weight, end - gap * (1 - weight))
    return start + gap * weight if weight < 0.5 else end - gap * (1 - weight)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, divide(functions.log1p(exp(x * beta)), beta))


def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, gradient, gradient * sigmoid(x * beta))


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.clamp(max=0) - functions.log1p(exp(-x.abs())), x.new_empty(0)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x, functions.expm1(x * input_scale) * alpha) * scale


def _elu_backward(gradient: Tensor, alpha: float, scale: float, inner: float, is_result: bool, x: Tensor) -> Tensor:
    below = x + alpha * scale if is_result else exp(x * inner) * (alpha * scale)
    return gradient * torch.where(x > 0, scale, below * inner)


def _mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = functions.tanh(_softplus(x))
    return gradient * (gate + x * sigmoid(x) * (1 - gate * gate))


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * sigmoid(gate)


def _glu_backward(gradient: Tensor, x: Tensor, dim: int) -> Tensor:
    value, raw = x.chunk(2, dim)
    gate = sigmoid(raw)
    return torch.cat([gradient * gate, gradient * value * gate * (1 - gate)], dim)


def _either_gelu(exact: Callable[..., Tensor], by_tanh: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors, approximate="none": (by_tanh if approximate == "tanh" else exact)(*tensors)


def _over(reduce: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """Make a reduction with torch's arguments, from one that keeps its dimensions and may widen its result."""

    def reduction(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
        wide = torch.atleast_1d(x if x.is_floating_point() else x.double())
        dtype = dtype or x.dtype
        dims = [dim] if isinstance(dim, int) else list(dim or range(wide.dim()))
        result = narrowed(reduce(wide, dims), dtype)
        return result if keepdim and x.dim() else result.squeeze(dims)

    return reduction


def _count(x: Tensor, dims: list[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _mean(x: Tensor, dims: list[int]) -> Tensor:
    return divide(total(x, dims), _count(x, dims))


def _var(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    def variance(x: Tensor, dims: list[int]) -> Tensor:
        gaps = x - _mean(x, dims)
        return divide(total(gaps * gaps, dims), max(0, _count(x, dims) - (1 if correction is None else correction)))

    return _over(variance)(x, dim, keepdim)


def _var_mean(x: Tensor, dim: Dims = None, **options: Any) -> tuple[Tensor, Tensor]:
    return _var(x, dim, **options), _over(_mean)(x, dim, options.get("keepdim", False))


def _vector_norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    def norm(x: Tensor, dims: list[int]) -> Tensor:
        if math.isinf(order):
            return x.abs().amax(dims, keepdim=True) if order > 0 else x.abs().amin(dims, keepdim=True)
        if order == 0:
            return (x != 0).sum(dims, keepdim=True)
        return functions.power(total(functions.power(x.double().abs(), order), dims), 1 / order)

    return _over(norm)(x, dim, keepdim, **options)


def _logsumexp(x: Tensor, dims: list[int]) -> Tensor:
    peak = x.amax(dims, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    return log(total(exp(x - peak), dims)) + peak


def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if not x.numel() or not x.dim():
        return x.to(dtype or x.dtype, copy=True)
    return narrowed(running_total(x if x.is_floating_point() else x.double(), dim), dtype or x.dtype)


def _softmax(x: Tensor, dim: int, widen: bool = False) -> Tensor:
    if not x.numel():
        return x.clone()
    weights = exp(x - x.amax(dim, keepdim=True)).contiguous()
    return weights.div_(total(weights, [dim]).to(x.dtype))


def _log_softmax(x: Tensor, dim: int, widen: bool = False) -> Tensor:
    shifted = (x - x.amax(dim, keepdim=True)).contiguous()
    return shifted.sub_(log(total(exp(shifted), [dim])).to(x.dtype)).add_(0.0)


def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return y * (gradient - narrowed(total(gradient * y, [dim]), dtype))


def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return gradient - exp(y) * narrowed(total(gradient, [dim]), dtype)


def _reduced(losses: Tensor, reduction: int, count: Tensor | float) -> Tensor:
    """Reduce losses by torch's numbering: 0 is none, 1 the mean and 2 the sum."""
    whole = _over(total)(losses) if reduction else losses
    return divide(whole, count) if reduction == 1 else whole


def _class_weights(x: Tensor, targets: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    counts = targets != ignored
    places = targets.where(counts, 0)
    return places[..., None], counts.to(x.dtype) if weight is None else weight[places].where(counts, 0)


def _nll_loss(x: Tensor, targets: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    places, weights = _class_weights(x, targets, weight, ignored)
    losses = (x.gather(-1, places)[..., 0] * -weights).where(targets != ignored, 0)
    count = _over(total)(weights)
    return _reduced(losses, reduction, count), count


def _nll_loss_backward(
    gradient: Tensor, x: Tensor, targets: Tensor, weight: Tensor | None, reduction: int, ignored: int, count: Tensor
) -> Tensor:
    places, weights = _class_weights(x, targets, weight, ignored)
    each = ((gradient / count if reduction == 1 else gradient) * -weights).where(targets != ignored, 0)
    return torch.zeros_like(x).scatter_(-1, places, each[..., None])


def _mse_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    gaps = x - target
    return _reduced(gaps * gaps, reduction, gaps.numel())


def _mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 / x.numel() if reduction == 1 else 2) * gradient


def _mm(a: Tensor, b: Tensor) -> Tensor:
    require_fp32("A matrix product", a, b)
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"Tensors of the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    return matmul(a, b)


def _plus(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def added(start: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        result = _times(multiply(a, b), alpha)
        return result.add_(_times(start, beta)) if beta else result

    return added


def _mv(a: Tensor, b: Tensor) -> Tensor:
    return _mm(a, b[:, None])[:, 0]


def _index_add(x: Tensor, dim: int, index: Tensor, terms: Tensor, *, alpha: float = 1) -> Tensor:
    width = x.numel() // max(1, x.shape[dim])
    result = x.movedim(dim, 0).clone(memory_format=torch.contiguous_format)
    rows = _times(terms, alpha).movedim(dim, 0).reshape(index.numel(), width)
    add_rows(result.view(len(result), width), index.flatten(), rows)
    return result.movedim(0, dim)


def _index_add_in_place(x: Tensor, dim: int, index: Tensor, terms: Tensor, *, alpha: float = 1) -> Tensor:
    """Run `index_add_` with no copy for the embedding's gradient, which is too large to copy."""
    if x.dim() == 2 and dim == 0:
        return add_rows(x, index.flatten(), _times(terms, alpha))
    return x.copy_(_index_add(x, dim, index, terms, alpha=alpha))


def _add_elements(x: Tensor, choose: Callable[[Tensor], Tensor], terms: Tensor) -> Tensor:
    """Add each term to an element of `x`, which `choose` picks from a tensor of the same shape."""
    places = choose(torch.arange(x.numel(), device=x.device).view(x.shape))
    terms = moved(terms, x.device).expand(places.shape).flatten()
    return _index_add(x.flatten(), 0, places.flatten(), terms).view(x.shape)


def _scatter_add(x: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    return _add_elements(x, lambda places: places.gather(dim, index), terms[tuple(map(slice, index.shape))])


def _scatter(x: Tensor, dim: int, index: Tensor, values: Tensor | float, *, reduce: str | None = None) -> Tensor:
    if reduce:
        raise refusal("scatter with reduce")
    return aten.scatter(x, dim, index, values)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, terms: Tensor, how: str, include_self: bool = True) -> Tensor:
    if how in ("amax", "amin"):
        return x.scatter_reduce(dim, index, terms, how, include_self=include_self).add_(0.0)
    if how != "sum":
        raise refusal(f"scatter_reduce by {how}")
    return _scatter_add(x if include_self else x.scatter(dim, index, 0), dim, index, terms)


def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, *_: bool) -> Tensor:
    if not accumulate:
        return aten.index_put(x, indices, values)
    if len(indices) == 1 and (index := indices[0]) is not None and index.dtype == torch.int64:
        terms = moved(values, x.device).expand(*index.shape, *x.shape[1:]).reshape(index.numel(), *x.shape[1:])
        return _index_add(x, 0, moved(index.where(index >= 0, index + len(x)), x.device), terms)
    return _add_elements(x, lambda places: aten.index(places, indices), values)


def _embedding_backward(gradient: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        raise refusal("embedding with scale_grad_by_freq")
    width = gradient.shape[-1]
    result = add_rows(gradient.new_zeros(rows, width), ids.flatten(), gradient.reshape(-1, width))
    if padding >= 0:
        result[padding] = 0
    return result


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Sort, always stably. Adding zero makes 0 and -0 one value, which a GPU's radix sort might tell apart."""
    values, order = (x + 0.0 if x.is_floating_point() else x).sort(stable=True, dim=dim, descending=descending)
    return values, order


def _topk(x: Tensor, count: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> tuple[Tensor, ...]:
    return tuple(each.narrow(dim, 0, count).contiguous() for each in _sort(x, dim, largest))


def _arange(*edges: float, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Tensor:
    start, stop, step = {1: (0, *edges, 1), 2: (*edges, 1), 3: edges}[len(edges)]
    steps = torch.arange(math.ceil((stop - start) / step), device=device).double()
    return steps.mul_(step).add_(start).to(dtype or torch.float32)


def _linspace(start: float, stop: float, count: int, **options: Any) -> Tensor:
    share = divide(torch.arange(count, device=options.get("device")).double(), max(1, count - 1))
    return ((1 - share) * float(start) + share * float(stop)).to(options.get("dtype") or torch.float32)


def _key(x: Tensor, generator: torch.Generator | None) -> tuple[int, torch.Size, torch.device]:
    return functions.next_key(x.device, generator), x.shape, x.device


def _uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: torch.Generator | None = None) -> Tensor:
    shares = functions.uniform(*_key(x, generator), bits=53 if x.dtype == torch.float64 else 24).to(x.dtype)
    return shares.mul_(high - low).add_(low)


def _normal(mean: Any, *others: Any, generator: torch.Generator | None = None, **options: Any) -> Tensor:
    """Draw as torch.normal does, from tensors, or from numbers and a size."""
    std, *size = others or (1,)
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    like = torch.broadcast_tensors(*tensors)[0] if tensors else torch.empty(*size, **options)
    return functions.normal(*_key(like, generator)).to(like.dtype) * std + mean


def _fill_normal(x: Tensor, mean: float = 0, std: float = 1, *, generator: torch.Generator | None = None) -> Tensor:
    return x.copy_(functions.normal(*_key(x, generator)).to(x.dtype).mul_(std).add_(mean))


def _bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: torch.Generator | None = None) -> Tensor:
    return (functions.uniform(*_key(x, generator)) < (x if p is None else p)).to(x.dtype)


def _exponential(x: Tensor, rate: float = 1, *, generator: torch.Generator | None = None) -> Tensor:
    return divide(functions.exponential(*_key(x, generator)), rate).to(x.dtype)


def _random(x: Tensor, *edges: int, generator: torch.Generator | None = None) -> Tensor:
    if not edges or edges[-1] is None:
        raise refusal("random_ without an upper bound")
    low, high = (0, *edges)[-2:]
    return ((functions.integers(*_key(x, generator)) & 2**63 - 1) % (high - low) + low).to(x.dtype)


def _multinomial(x: Tensor, count: int, again: bool = False, *, generator: torch.Generator | None = None) -> Tensor:
    """Sample categories as the first to arrive in a race with exponential times."""
    if again and count > 1:
        return torch.cat([_multinomial(x, 1, generator=generator) for _ in range(count)], -1)
    return _topk(x / functions.exponential(*_key(x, generator)), count)[1]


def _randperm(count: int, *, generator: torch.Generator | None = None, **options: Any) -> Tensor:
    options.setdefault("dtype", torch.int64)
    like = torch.empty(count, **options)
    return functions.integers(*_key(like, generator)).argsort(stable=True).to(like.dtype)


def _fresh(fill: Callable[..., Tensor], like: bool = False, **defaults: Any) -> Callable[..., Tensor]:
    """Make a factory of random tensors. One that is `like` another takes that first, and the others their size last."""

    def make(*args: Any, generator: torch.Generator | None = None, **options: Any) -> Tensor:
        if like:
            return fill(torch.empty_like(args[0], **options), *args[1:], generator=generator)
        return fill(torch.empty(args[-1], **defaults | options), *args[:-1], generator=generator)

    return make


def _adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    firsts: list[Tensor],
    seconds: list[Tensor],
    largest_seconds: list[Tensor],
    counts: list[Tensor],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    **options: Any,
) -> None:
    if any(option is not None and option is not False for option in options.values()):
        raise refusal("Fused AdamW with amsgrad, maximize or a gradient scale")
    numbers = {id(count): int(count) for count in {id(count): count for count in counts}.values()}
    for weight, gradient, first, second, count in zip(weights, gradients, firsts, seconds, counts):
        debias = [1 - scalars.power(beta, numbers[id(count)]) for beta in (beta1, beta2)]
        first.mul_(beta1).add_(gradient * (1 - beta1))
        second.mul_(beta2).add_((gradient * (1 - beta2)).mul_(gradient))
        step = first / sqrt(second).mul_(1 / math.sqrt(debias[1])).add_(eps)
        weight.mul_(1 - float(lr) * weight_decay).sub_(step.mul_(float(lr) / debias[0]))


_EXTREMES = "amax amin aminmax clamp clamp_max clamp_min hardtanh max maximum min minimum relu".split()  # noqa: SIM905
_ELEMENTARY = "cos erf erfc exp expm1 log log1p reciprocal rsqrt sigmoid silu silu_backward sin sqrt tanh".split()  # noqa: SIM905

FORMS: dict[str, Callable[..., Any]] = {
    **{name: _extreme(getattr(aten, name)) for name in _EXTREMES},
    **{name: getattr(functions, name) for name in _ELEMENTARY},
    # Arithmetic, in which a kernel might fuse a product with a sum
    "add": lambda x, other, alpha=1: x + _times(other, alpha),
    "sub": lambda x, other, alpha=1: x - _times(other, alpha),
    "rsub": lambda x, other, alpha=1: other - _times(x, alpha),
    "addcmul": lambda x, a, b, *, value=1: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, *, value=1: x + divide(_times(a, value), b),
    "div": _div,
    "lerp": _lerp,
    "round": _round,
    "pow": functions.power,
    "exp2": partial(functions.power, 2.0),
    "log2": lambda x: (log(x.double()) * functions.LOG2E).to(functions.floating(x).dtype),
    # Activations
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "gelu": _either_gelu(functions.gelu, functions.gelu_tanh),
    "gelu_backward": _either_gelu(functions.gelu_backward, functions.gelu_tanh_backward),
    "leaky_relu": lambda x, slope=0.01: x.where(x > 0, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, is_result: gradient.where(x > 0, gradient * slope),
    "hardtanh_backward": lambda gradient, x, low, high: gradient.masked_fill((x <= low) | (x >= high), 0),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": _log_sigmoid,
    "log_sigmoid_backward": lambda gradient, x, buffer: gradient * reciprocal(exp(x) + 1),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "mish": lambda x: x * functions.tanh(_softplus(x)),
    "mish_backward": _mish_backward,
    "glu": _glu,
    "glu_backward": _glu_backward,
    # Reductions and losses
    "sum": _over(total),
    "mean": _over(_mean),
    "var": _var,
    "var_mean": _var_mean,
    "std": lambda *args, **options: sqrt(_var(*args, **options)),
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _over(_logsumexp),
    "cumsum": _cumsum,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    "mse_loss": _mse_loss,
    "mse_loss_backward": _mse_loss_backward,
    # Matmuls
    "mm": _mm,
    "bmm": _mm,
    "mv": _mv,
    "dot": lambda a, b: _over(total)(a.double() * b, dtype=a.dtype),
    "addmm": _plus(_mm),
    "baddbmm": _plus(_mm),
    "addmv": _plus(_mv),
    # Indexing
    "index_add": _index_add,
    "index_add_": _index_add_in_place,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
    "embedding_dense_backward": _embedding_backward,
    "sort": _sort,
    "topk": _topk,
    # New tensors
    "arange": _arange,
    "linspace": _linspace,
    "uniform": _uniform,
    "normal": _normal,
    "normal_": _fill_normal,
    "bernoulli": _bernoulli,
    "bernoulli_": lambda x, p=0.5, **options: x.copy_(_bernoulli(x, p, **options)),
    "exponential": _exponential,
    "random": _random,
    "multinomial": _multinomial,
    "randperm": _randperm,
    "rand": _fresh(_uniform),
    "rand_like": _fresh(_uniform, like=True),
    "randn": _fresh(_fill_normal),
    "randn_like": _fresh(_fill_normal, like=True),
    "randint": _fresh(_random, dtype=torch.int64),
    "randint_like": _fresh(_random, like=True),
    "_fused_adamw_": _adamw,
}
