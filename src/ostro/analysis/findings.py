"""What a replay found out, and the experiments that its verdict may still ask for. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ostro.analysis.growth import Growth
from ostro.analysis.trouble import Trouble


class Score(NamedTuple):
    """Of some weights on a batch, or the mean over a few. What is not finite is infinite."""

    loss: float
    grad_norm: float


class Mismatch(NamedTuple):
    step: int
    kind: Literal["tokens", "set-up", "unexplained"]
    reason: str
    fingerprint: str  # that the replay gave


@dataclass
class ReplayFindings:
    """The other batches are a few of the healthy past, and are the same ones in every experiment."""

    step: int
    trouble: Trouble | None  # as the record has it
    has_own_code: bool  # a plug-in, a class of transformers, or a script's patch
    recorded: Score
    changes: dict[int, str]  # what the recipe changes at a step, in words
    mismatch: Mismatch | None = None
    trouble_recurs: bool = True  # in the replay
    first_non_finite: tuple[str, str] | None = None  # a module and a direction
    out_of_range: bool = False
    weights_ratio: float | None = None  # of their norm to a healthy one
    logits: Growth | None = None
    residual: Growth | None = None
    other_batches: Score | None = None  # under the step's own weights
    # These are under healthy weights: those after `healthy_step`.
    healthy_step: int | None = None
    healthy_other_batches: Score | None = None
    healthy_this_batch: Score | None = None
    odd_batches: dict[int, Score] = field(default_factory=dict)  # by step, from the onset on
    learned_from: list[int] = field(default_factory=list)  # those of them that were not skipped
    odd_documents: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # of the first of those, and of `step`


class Experiments(Protocol):
    """A rerun goes from `start` to just before the step in question, and gives its score on the other batches."""

    start: int

    def rerun_without(self, steps: list[int]) -> Score: ...

    def rerun_with_lr(self, factor: float) -> Score: ...

    def rerun_with_qk_frozen(self) -> Score | None:
        """None if the model has no queries and keys that are known by name."""

    def in_fp32(self) -> tuple[Score, Score] | None:
        """The step's own weights on its batch and on the others. None unless it overflowed in fp16."""

    def fingerprint_at(self, step: int) -> str:
        """From a second replay."""
