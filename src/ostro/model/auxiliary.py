"""What a module gives beside its output: auxiliary losses, and values to log."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Emitted(NamedTuple):
    name: str
    value: Tensor
    is_loss: bool


Row = tuple[str, bool, float, float]  # a name, whether it is summed, a count of targets, and the value times that
LoadRow = tuple[int, list[int]]  # a layer, and the tokens that each of its experts was sent
_LOAD, _ENTROPY = "experts/load", "experts/entropy"
_emitted: list[Emitted] = []
_real: list[Tensor | None] = [None]
_step = [torch.zeros((), device="cpu")]


def current_step() -> Tensor:
    """Return the step that is being trained, or in evaluation the last one that was.

    It is a tensor on the host, so that a compiled block is not compiled again for each step.
    """
    return _step[0]


def set_current_step(step: int) -> None:
    _step[0] = torch.tensor(float(step), dtype=torch.float32, device="cpu")


def real_tokens(like: Tensor) -> Tensor | None:
    """Return which places [B, T] of the pass are not padding, or None if all are. `like` has one row for each."""
    real = _real[0]
    return real if real is not None and len(like) in (len(real), real.numel()) else None


def with_real_tokens(real: Tensor | None, forward: Callable[..., Any], *arguments: Any) -> Any:
    outer, _real[0] = _real[0], real
    try:
        return forward(*arguments)
    finally:
        _real[0] = outer


def add_loss(value: Tensor, name: str = "aux_loss") -> None:
    """Add a scalar to the objective, from within a module's `forward`.

    It is summed over the layers, and averaged over the step's micro-batches by their targets.
    """
    _emitted.append(Emitted(name, _scalar(value, name), True))


def log(**values: Tensor | float) -> None:
    """Put scalars in the step's line of metrics.jsonl, as their means over the layers and the micro-batches."""
    for name, value in values.items():
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
        _emitted.append(Emitted(name, _scalar(tensor, name), False))


def log_routing(load: Tensor, entropy: Tensor | None = None) -> None:
    """Log a router's count of tokens for each expert, and the mean entropy of its scores."""
    _emitted.append(Emitted(_LOAD, load, False))
    if entropy is not None:
        _emitted.append(Emitted(_ENTROPY, entropy, False))


def _scalar(value: Tensor, name: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"{name} should be a tensor of one number. Take its mean")
    return value.float().reshape(())


def collecting(forward: Callable[..., Any], *arguments: Any) -> tuple[Any, list[Emitted]]:
    """Call `forward`, and return its output with the losses and values that it emitted."""
    outer = list(_emitted)  # an objective's, around the blocks'
    _emitted.clear()
    try:
        return forward(*arguments), list(_emitted)
    finally:
        _emitted[:] = outer


class _Attach(torch.autograd.Function):
    """The identity, whose backward pass also gives other tensors a constant gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: float, *others: Tensor) -> Tensor:
        ctx.gradient = gradient
        ctx.others = [(other.shape, other.dtype, other.device) for other in others]
        return x.clone()  # a view could not be changed in place by the next block

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        filled = [torch.full(shape, ctx.gradient, dtype=dtype, device=device) for shape, dtype, device in ctx.others]
        return outer[0], None, *filled


class Auxiliary:
    """Routes a step's auxiliary losses into its backward passes, at their own layers, and keeps values to log."""

    def __init__(self) -> None:
        self._scale, self._targets = 0.0, 0
        self._kept: list[tuple[str, bool, float, Tensor]] = []
        self.loads: dict[int, Tensor] = {}  # by layer: each expert's tokens in this rank's passes of the step

    def clear(self) -> None:
        self._kept, self.loads = [], {}

    def begin_pass(self, scale: float, targets: int) -> None:
        """Start a micro-batch. `scale` multiplies one target's loss; a dummy has no targets, and so adds nothing."""
        self._scale = scale
        self._targets = targets

    def attach(
        self, x: Tensor, emitted: list[Emitted], plugin: nn.Module | None, layer: int = 0, others: Sequence[Tensor] = ()
    ) -> Tensor:
        """Return `x` with the layer's auxiliary losses added to its backward pass.

        A plug-in's parameter that the pass did not use gets a zero gradient, without which it would keep the last
        step's, or the ranks' collectives would disagree. So do any `others`.
        """
        if not torch.is_grad_enabled():
            return x
        if plugin is not None:
            x = _Attach.apply(x.float(), 0.0, *plugin.parameters(), *others)
        for name, value, is_loss in emitted:
            if name != _LOAD:
                self.keep(f"experts/{layer}/entropy" if name == _ENTROPY else name, value, summed=is_loss)
            elif self._targets:
                self.loads[layer] = self.loads.get(layer, 0) + value
        losses = [each.value for each in emitted if each.is_loss and each.value.requires_grad]
        return _Attach.apply(x, self._scale * self._targets, *losses) if losses else x

    def keep_total(self, name: str, total: Tensor) -> None:
        """Record a sum over some of the pass's targets, to be logged as the mean over the step's."""
        self.keep(name, total / max(1, self._targets), summed=True)

    def keep(self, name: str, mean: Tensor, summed: bool, weight: float | None = None) -> None:
        """Record a value of the pass, which by default weighs as much as it has targets."""
        if weight := self._targets if weight is None else weight:
            self._kept.append((name, summed, weight, mean.detach()))

    def take_loads(self) -> dict[int, Tensor]:
        loads = self.loads
        self.loads = {}
        return loads

    def take_rows(self, device: torch.device) -> list[Row | LoadRow]:
        kept = self._kept
        self._kept = []
        if not kept:
            return []
        means = torch.stack([value.to(device) for *_, value in kept])
        values = iter(torch.cat([each.double() for each in (means, *self.loads.values())]).tolist())  # in one wait
        rows = [(name, summed, targets, targets * next(values)) for name, summed, targets, _ in kept]
        return [*rows, *((layer, [int(next(values)) for _ in range(len(load))]) for layer, load in self.loads.items())]


def merge_rows(rows: Iterable[Row | LoadRow], targets: int) -> dict[str, float]:
    """Merge the values of all passes into the step's metrics. The sums are exact, so their order does not matter."""
    by_name: dict[str, list[Row]] = defaultdict(list)
    loads: dict[int, list[list[int]]] = defaultdict(list)
    for row in rows:
        if len(row) == 2:
            loads[row[0]].append(row[1])
        else:
            by_name[row[0]].append(row)
    merged = {}
    for name, own in sorted(by_name.items()):
        terms = [row[3] for row in own]
        weight = targets if own[0][1] else math.fsum(row[2] for row in own)
        merged[name] = math.fsum(terms) / weight if all(map(math.isfinite, terms)) else math.nan
    for layer, parts in sorted(loads.items()):
        load = [sum(counts) for counts in zip(*parts)]
        merged[f"experts/{layer}/max_load"] = max(load) * len(load) / sum(load)
        merged[f"experts/{layer}/dead"] = load.count(0)
    return merged
