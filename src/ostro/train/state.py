"""All of a run's state that is no tensor, and the record that each step leaves."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ostro.config.timeline import Ledger


class Rollback(BaseModel):
    """It changes only the steps after its anchor, so every checkpoint up to there stays valid."""

    diverged_at: int
    anchor: int
    passed_from: int  # the data of the steps from here to `diverged_at` is not learned from
    lr_factor: float


class GuardState(BaseModel):
    losses: list[float] = []
    log_norms: list[float] = []
    lowest_ceiling: float | None = None
    strikes: int = 0
    norm_was_outlying: bool = False
    rollbacks: list[Rollback] = []

    def forget_history(self) -> None:
        """For when the data changes on purpose, and the loss may jump."""
        self.losses, self.log_norms, self.lowest_ceiling = [], [], None


class State(BaseModel):
    step: int = 0
    updates: int = 0  # Adam's count, which a skipped step does not advance
    loss_scale: float | None = None  # only in fp16
    steps_at_scale: int = 0
    guard: GuardState = GuardState()


@dataclass(frozen=True)
class StepRecord:
    ledger: Ledger
    loss: float
    source_losses: dict[str, float]
    targets: int
    lr: float
    grad_norm: float  # before clipping
    fingerprint: str  # of the weights after the step
    tokens_checksum: str  # of the step's batch
    tokens_per_second: float
    loss_scale: float | None  # that the step ran under, in fp16
    attempt: int
    skipped: str | None  # why the weights were not updated
    diverged: bool

    @property
    def step(self) -> int:
        return self.ledger.step

    def line(self) -> dict[str, Any]:
        """As it stands in metrics.jsonl."""
        always = ("loss", "lr", "grad_norm", "targets", "tokens_per_second", "fingerprint", "tokens_checksum")
        if_any = ("source_losses", "loss_scale", "attempt", "skipped")
        keys = [*always, *(key for key in if_any if getattr(self, key))]
        return self.ledger.totals() | {key: getattr(self, key) for key in keys}
