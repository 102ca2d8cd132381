"""What a plug-in imports: the decorators that register its parts, and Ostro's own parts to build on.

    from ostro import extend

    @extend.mlp("sine")
    class Sine(torch.nn.Module): ...

A recipe lists the file under `plugins`, and then names the part, as in `model.mlp: sine`.
"""

from collections.abc import Callable
from typing import TypeVar

from ostro.config.architecture import Architecture
from ostro.evals.scoring import Request, Scorer
from ostro.model.attention import Attend, Context, rotate
from ostro.model.auxiliary import add_loss, current_step, log
from ostro.model.parameters import declare, linear
from ostro.model.transformer import MLP, Attention, Block, Norm, make_attention, make_mlp, make_norm
from ostro.plugins.registry import register
from ostro.probes.statistics import Max, Mean, Sum, statistic
from ostro.runs.trackers.base import Entry, Tracker
from ostro.train.callbacks import Callback, Launch, Step

__all__ = [
    "MLP", "Architecture", "Attend", "Attention", "Block", "Callback", "Context", "Entry", "Launch", "Max", "Mean",
    "Norm", "Request", "Scorer", "Step", "Sum", "Tracker", "add_loss", "attention", "block", "callback", "current_step",
    "declare", "linear", "log", "loss", "make_attention", "make_mlp", "make_norm", "mlp", "norm", "optimizer", "reader",
    "rotate", "schedule", "statistic", "task", "tracker",
]  # fmt: skip

T = TypeVar("T")


def mlp(name: str) -> Callable[[T], T]:
    """Register a `model.mlp`: a module made from `(config, **options)`, with `forward(x)` on [B, T, width]."""
    return register("mlp", name)


def attention(name: str) -> Callable[[T], T]:
    """Register a `model.attention`: a module made like an MLP, with `forward(x, context)` or `forward(x)`."""
    return register("attention", name)


def norm(name: str) -> Callable[[T], T]:
    """Register a `model.norm`: a module made from `(config, size, **options)`, with `forward(x)` on [..., size]."""
    return register("norm", name)


def block(name: str) -> Callable[[T], T]:
    """Register a `model.block`: like attention, but from the residual stream to the residual stream."""
    return register("block", name)


def optimizer(name: str) -> Callable[[T], T]:
    """Register an `optim.name`: a `torch.optim.Optimizer`, made from `(params, lr, weight_decay, **optim.options)`."""
    return register("optimizer", name)


def schedule(name: str) -> Callable[[T], T]:
    """Register an `optim.schedule`: a function of `(step, steps, **options)`, giving a share of the peak rate."""
    return register("schedule", name)


def loss(name: str) -> Callable[[T], T]:
    """Register a `train.loss`: a function from logits [tokens, vocabulary] and targets [tokens] to losses [tokens]."""
    return register("loss", name)


def callback(name: str) -> Callable[[T], T]:
    """Register one of `callbacks`: a subclass of `Callback`, made from its options."""
    return register("callback", name)


def task(name: str) -> Callable[[T], T]:
    """Register one of `eval.tasks`: a function from `(scorer, **options)` to a dictionary of numbers."""
    return register("task", name)


def reader(name: str) -> Callable[[T], T]:
    """Register a source's `format`: a function of `(path, **options)` that yields each document's text."""
    return register("reader", name)


def tracker(name: str) -> Callable[[T], T]:
    """Register one of `trackers.custom`: a subclass of `Tracker`, made from `(run_dir, **options)`."""
    return register("tracker", name)
