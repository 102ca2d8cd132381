"""Tries a back end on a run's own shapes: against the reference, and twice on dirtied memory, for the same bits."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostro.config.data import IGNORED
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.errors import LESS_MEMORY, RunError, first_line
from ostro.ops import attention, cross_entropy, gradient_sum, grouped_matmul, linear, update
from ostro.ops.compiling import compiled, start_afresh
from ostro.ops.kernels import compute_dtype, load_backend
from ostro.ops.plan import CHUNK_LOGITS, GRID_BITS, logit_cap

# The distance from the reference, over the reference's norm, that rounding explains.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
NEWTON_SCHULZ = 0.06  # its five steps in bf16 are off by more than one matmul
SAMPLED_QUERIES = 512  # to 1,023, spread over a longer sequence
AT_ONCE = 64  # queries or tokens in the reference, which would not fit with all


class Verdict(NamedTuple):
    fault: str | None  # completes "The kernel ..."
    error: float | None = None
    seconds: float | None = None  # of a forward and backward pass


class _Case(NamedTuple):
    run: Callable[[Any], Sequence[Tensor]]  # with a kernel
    errors: Callable[[Sequence[Tensor]], list[float]]  # of what that gave
    tolerance: float


class _Inputs:
    """Seeded tensors, on the device and in the precision of a run."""

    def __init__(self, recipe: ResolvedRecipe, device: torch.device) -> None:
        self.recipe, self.model, self.device = recipe, recipe.model, device
        self.dtype = compute_dtype(recipe.train.precision)
        self.rows = recipe.train.micro_batch_size
        self.tokens = self.rows * recipe.data.seq_len // recipe.parallel.context
        self.generator = torch.Generator().manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        generator = self.generator if self.device.type == "cpu" else None
        return torch.randn(shape, generator=generator, device=self.device).mul_(std).to(dtype or self.dtype)

    def as_in_a_block(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Compile a function on a GPU, whose libraries may not be traceable. On a CPU that would only take time."""
        return compiled(function) if self.device.type == "cuda" and self.recipe.runtime.compile else function


def is_used(operation: str, recipe: Recipe) -> bool:
    if operation == "grouped_matmul":
        return recipe.model.is_built_in and recipe.model.experts > 0
    return recipe.model.is_built_in or operation != "attention"


def examine(operation: str, name: str, recipe: ResolvedRecipe, device: torch.device, timed: bool = False) -> Verdict:
    """Check that a back end agrees with the reference and repeats bitwise, and time it if asked."""
    if not is_used(operation, recipe):
        return Verdict(None)
    error, seconds = 0.0, 0.0
    if recipe.runtime.compile:
        start_afresh()  # or the verdict would depend on what this process has compiled
    try:
        kernel = load_backend(operation, name)
        for case in _CASES[operation](_Inputs(recipe, device)):
            first = [each.clone() for each in case.run(kernel)]
            _dirty_memory(first)
            if not all(torch.equal(*map(_bits, pair)) for pair in zip(first, case.run(kernel), strict=True)):
                return Verdict("gave other bits the second time")
            errors = case.errors(first)
            error = math.nan if any(map(math.isnan, errors)) else max(error, *errors)
            if not all(each <= case.tolerance for each in errors):
                return Verdict(f"is off by {error:.1e}, where rounding explains {case.tolerance:.0e}", error)
            seconds += min(_seconds(case, kernel) for _ in range(3)) if timed else 0
    except torch.OutOfMemoryError as failure:  # which may pass, and must not decide a run's bits
        raise RunError(f"The {operation} kernel {name} ran out of memory in its check. {LESS_MEMORY}") from failure
    except Exception as failure:  # of a library, a compiler or a driver that Ostro has never met
        return Verdict(f"failed with {first_line(failure)}")
    return Verdict(None, error, seconds if timed else None)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _dirty_memory(results: list[Tensor]) -> None:
    """Leave NaNs where the next results and their fp32 accumulators are likely to be put."""
    sizes = [size for each in results for size in (each.nbytes, 4 * each.numel())]
    _ = [results[0].new_full((size,), 255, dtype=torch.uint8) for size in sizes]


def _seconds(case: _Case, kernel: Any) -> float:
    began = time.perf_counter()
    float(case.run(kernel)[-1].flatten()[0])  # which waits for a GPU
    return time.perf_counter() - began


def _distances(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    pairs = zip(found, expected, strict=True)
    return [
        float(torch.dist(ours.float(), theirs.float()) / theirs.float().norm().clamp(min=1e-30))
        for ours, theirs in pairs
    ]


def _differentiated(function: Callable[..., Tensor], inputs: Sequence[Tensor], outer: Tensor) -> list[Tensor]:
    """Return a function's output, and its inputs' gradients."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, outer.to(output.dtype))]


def _attention(given: _Inputs) -> Iterator[_Case]:
    model, parallel, length = given.model, given.recipe.parallel, given.recipe.data.seq_len
    heads = max(1, model.heads // parallel.tensor // parallel.context)
    kv_heads = math.gcd(heads, math.lcm(model.kv_heads // parallel.tensor, parallel.context) // parallel.context)
    settings = attention.Settings(model.attention_scale, model.attention_cap)
    # Slices of one projection, with scores that have a deviation of 2.
    q, k, v = given.normal(given.rows, length, heads + 2 * kv_heads, model.head_size).split(
        [heads, kv_heads, kv_heads], 2
    )
    q.mul_(2 / (settings.scale * model.head_size**0.5))
    sampled = torch.arange(length - 1, -1, -max(1, length // SAMPLED_QUERIES), device=given.device)
    d_out = given.normal(*q.shape)
    d_out[-1] = torch.zeros_like(d_out[-1]).index_copy(0, sampled, d_out[-1, sampled])
    places = torch.arange(length, device=given.device)[None]
    starts = places.new_zeros(1, 1)
    if documents := given.recipe.data.has_document_masks:
        periods = length // 3 + 1 + 7 * torch.arange(given.rows, device=given.device)[:, None]
        starts = places // periods * periods

    def run(mask: attention.Mask, kernel: attention.Kernel) -> list[Tensor]:
        attend = given.as_in_a_block(kernel.attend)
        prepared = kernel.prepare(mask, given.rows, settings)
        return _differentiated(lambda *inputs: attend(*inputs, prepared, settings), (q, k, v), d_out)

    def errors(mask: attention.Mask, found: Sequence[Tensor]) -> list[float]:
        """Compare with the reference in the batch's last row, where only the sampled queries have a gradient."""
        outputs, gradients = [], [torch.zeros_like(each[-1:], dtype=torch.float32) for each in (q, k, v)]
        for some in sampled.split(AT_ONCE):
            flags = (places >= mask.first[-1, some, None]) & (places <= some[:, None])
            reference = partial(attention.reference, mask=flags, settings=settings)
            inputs = q[-1:, some].float(), k[-1:].float(), v[-1:].float()
            out, d_q, d_k, d_v = _differentiated(reference, inputs, d_out[-1:, some])
            outputs.append(out)
            gradients = [gradients[0].index_copy(1, some, d_q), gradients[1] + d_k, gradients[2] + d_v]
        ours = [found[0][-1:, sampled], *(each[-1:] for each in found[1:])]
        return _distances(ours, [torch.cat(outputs, 1), *gradients])

    for window in {min(model.window_of(layer) or length, length) for layer in range(model.layers)}:
        first = torch.maximum(starts, places - window + 1)
        mask = attention.Mask(first, length, window if window < length else None, documents)
        yield _Case(partial(run, mask), partial(errors, mask), TOLERANCE[given.dtype])


def _linear(given: _Inputs) -> Iterator[_Case]:
    model, width = given.model, given.model.width
    sizes = [heads * model.head_size // given.recipe.parallel.tensor for heads in (model.heads, *[model.kv_heads] * 2)]
    inputs = (
        given.normal(given.tokens, width),
        given.normal(sum(sizes)),
        given.normal(sum(sizes), width, std=width**-0.5),
    )
    d_out = given.normal(given.tokens, sum(sizes))
    reference = linear.fp8_reference if given.recipe.train.precision == "fp8" else linear.reference

    def run(kernel: linear.Kernel) -> list[Tensor]:
        return _differentiated(lambda x, bias, weights: kernel(x, weights.split(sizes), bias), inputs, d_out)

    def errors(found: Sequence[Tensor]) -> list[float]:
        return _distances(found, run(reference))

    yield _Case(lambda kernel: run(given.as_in_a_block(kernel)), errors, TOLERANCE[given.dtype])


def _cross_entropy(given: _Inputs) -> Iterator[_Case]:
    """Yield the cross-entropy's test case, on one chunk of tokens."""
    vocabulary, width = -(-given.model.vocab_size // given.recipe.parallel.tensor), given.model.width
    chunk = next(cross_entropy.token_chunks(given.tokens, CHUNK_LOGITS[given.device.type] // vocabulary))
    x = given.normal(min(given.tokens, chunk.stop), width, dtype=torch.float32)
    weight = given.normal(vocabulary, width, std=width**-0.5, dtype=torch.float32)
    targets = torch.randint(vocabulary, (len(x),), generator=given.generator)
    targets[1::7], targets[0] = IGNORED, vocabulary - 1
    targets = targets.to(given.device)
    settings: dict[str, Any] = {"cap": logit_cap(given.recipe), "z_loss": given.recipe.train.z_loss, "scale": 64.0}
    head = cross_entropy.Head(given.dtype, **settings)

    def run(kernel: Any, head: cross_entropy.Head = head, some: slice = slice(None)) -> list[Tensor]:
        leaves = x[some].detach().requires_grad_(), weight.detach().requires_grad_()
        total, each = kernel.loss(*leaves, targets[some], head)
        return [each, *torch.autograd.grad(total, leaves)]

    def errors(found: Sequence[Tensor]) -> list[float]:
        expected = [torch.zeros_like(each) for each in found]
        for some in cross_entropy.token_chunks(len(x), AT_ONCE):
            expected[0][some], expected[1][some], d_weight = run(
                cross_entropy.REFERENCE, cross_entropy.Head(torch.float32, **settings), some
            )
            expected[2] += d_weight
        return _distances(found, expected)

    yield _Case(run, errors, TOLERANCE[given.dtype])


def _grouped_matmul(given: _Inputs) -> Iterator[_Case]:
    """Yield the experts' test case, in which the first expert gets no token and the last is another rank's."""
    model, width, hidden = given.model, given.model.width, given.model.expert_width
    held = model.experts // given.recipe.parallel.tensor
    preferences = torch.rand(given.tokens, model.experts + 1, generator=given.generator)
    preferences[:, 0] = -1
    chosen = preferences.topk(model.experts_per_token).indices.sort(1).values.clamp(max=held).to(given.device)
    shapes = [*[(hidden, width)] * (2 if model.gated else 1), (width, hidden)]
    inputs = [given.normal(given.tokens, width), given.normal(*chosen.shape, dtype=torch.float32)]
    inputs += [given.normal(held, *shape, std=shape[1] ** -0.5) for shape in shapes]
    d_out = given.normal(given.tokens, width)

    def run(kernel: grouped_matmul.Kernel) -> list[Tensor]:
        def mixed(x: Tensor, weights: Tensor, *matrices: Tensor) -> Tensor:
            return grouped_matmul.mix(kernel, x, weights, chosen, matrices, model.activation)

        return _differentiated(mixed, inputs, d_out)

    yield _Case(run, lambda found: _distances(found, run(grouped_matmul.reference)), TOLERANCE[given.dtype])


def _gradient_sum(given: _Inputs) -> Iterator[_Case]:
    terms = [given.normal(given.model.width + 3, given.model.width), given.normal(given.model.width)]

    def run(kernel: gradient_sum.GradientSum) -> list[Tensor]:
        if given.recipe.parallel.reduce != "exact":
            totals = [torch.ones_like(term, dtype=torch.float32) for term in terms]
            for total, term in zip(totals, terms):
                kernel.add(total, term)
            return totals
        totals = [term.new_ones(term.numel(), dtype=torch.int64) for term in terms]
        kernel.add_on_grid(totals[0], terms[0].view(1, -1).repeat(2, 1), 2.0**GRID_BITS)
        return [*totals, kernel.add_and_find_peaks(totals, terms, 2.0**GRID_BITS)]

    def errors(found: Sequence[Tensor]) -> list[float]:
        return [float((ours != theirs).float().mean()) for ours, theirs in zip(found, run(gradient_sum.REFERENCE))]

    yield _Case(run, errors, 0.0)


def _update(given: _Inputs) -> Iterator[_Case]:
    shapes = (given.model.width + 3, given.model.width), (given.model.width,)
    weights, gradients, firsts = ([given.normal(*shape, dtype=torch.float32) for shape in shapes] for _ in range(3))
    step = update.AdamStep(number=3, lr=0.1, gradient_factor=0.5, betas=(0.9, 0.95), eps=1e-3)

    def run(kernel: type[update.Update]) -> list[Tensor]:
        copies = [None if given.dtype == torch.float32 else each.to(given.dtype) for each in weights]
        states = zip(weights, firsts, copies)
        slots = [
            update.Slot(weight.clone(), first.clone(), first.square(), copy, (1.0, 0.1))
            for weight, first, copy in states
        ]
        for slot, sums in zip(slots, kernel(slots).adamw(gradients, step) or ()):
            is_copied = slot.copy is None or torch.equal(slot.copy, slot.weight.to(given.dtype))
            if not (is_copied and torch.equal(sums, update.Update.row_sums(slot.weight))):
                raise ArithmeticError("its copy or its row sums are not those of the weights that it wrote")
        changes = [slot.weight - weight for slot, weight in zip(slots, weights)]
        return [*changes, *(each for slot in slots for each in slot[1:3]), kernel.row_norms(gradients[0])]

    yield _Case(run, lambda found: _distances(found, run(update.Update)), TOLERANCE[torch.float32])
    if given.recipe.optim.name == "muon":
        matrices = given.normal(2, given.model.width, 2 * given.model.width, dtype=torch.float32)

        def orthogonalised(kernel: type[update.Update]) -> list[Tensor]:
            return [kernel.orthogonalise(matrices, given.dtype)]

        yield _Case(orthogonalised, lambda found: _distances(found, orthogonalised(update.Update)), NEWTON_SCHULZ)


_CASES = {
    "attention": _attention,
    "linear": _linear,
    "cross_entropy": _cross_entropy,
    "grouped_matmul": _grouped_matmul,
    "gradient_sum": _gradient_sum,
    "update": _update,
}
