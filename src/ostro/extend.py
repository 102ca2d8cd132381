"""What a plug-in imports: the decorators that register its parts, and Ostro's own parts to build on.

    from ostro import extend

    @extend.mlp("sine")
    class Sine(torch.nn.Module): ...

A recipe lists the file under `plugins`, and then names the part, as in `model.mlp: sine`.
"""

from collections.abc import Callable
from typing import TypeVar

from ostro.config.architecture import Architecture
from ostro.config.data import IGNORED
from ostro.evals.scoring import Request, Scorer
from ostro.model.attention import Attend, Context, rotate
from ostro.model.auxiliary import add_loss, current_step, log
from ostro.model.objective import Batch, Frozen, ModelView, Objective, Rollout
from ostro.model.parameters import declare, linear
from ostro.model.transformer import MLP, Attention, Block, Norm, make_attention, make_mlp, make_norm
from ostro.optim.update_rule import Update
from ostro.plugins.registry import register
from ostro.probes.statistics import Max, Mean, Sum, statistic
from ostro.runs.trackers.base import Entry, Tracker
from ostro.train.callbacks import Callback, Launch, Step

__all__ = [
    "IGNORED",
    "MLP",
    "Architecture",
    "Attend",
    "Attention",
    "Batch",
    "Block",
    "Callback",
    "Context",
    "Entry",
    "Frozen",
    "Launch",
    "Max",
    "Mean",
    "ModelView",
    "Norm",
    "Objective",
    "Request",
    "Rollout",
    "Scorer",
    "Step",
    "Sum",
    "Tracker",
    "Update",
    "add_loss",
    "attention",
    "block",
    "callback",
    "current_step",
    "declare",
    "embedding",
    "head",
    "linear",
    "log",
    "loss",
    "make_attention",
    "make_mlp",
    "make_norm",
    "mlp",
    "norm",
    "objective",
    "optimizer",
    "reader",
    "reward",
    "rotate",
    "schedule",
    "statistic",
    "task",
    "tracker",
    "update",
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


def embedding(name: str) -> Callable[[T], T]:
    """Register a `model.embedding`: like a block, from the tokens' embeddings to a residual stream [B, T, ...]."""
    return register("embedding", name)


def head(name: str) -> Callable[[T], T]:
    """Register a `model.head`: like a block, from the residual stream to the last norm's input [B, T, width]."""
    return register("head", name)


def objective(name: str) -> Callable[[T], T]:
    """Register a `train.objective`: a subclass of `Objective`, made from `(config, **options)`."""
    return register("objective", name)


def reward(name: str) -> Callable[[T], T]:
    """Register a `train.objective.reward`: a function from `(completion, record, **options)` to a number."""
    return register("reward", name)


def update(name: str) -> Callable[[T], T]:
    """Register an `optim.update`: an element-wise function from `(update, **options)` to the new weight."""
    return register("update", name)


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
