"""All of a run's state that is no tensor, the record of a step, and the result of a launch."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from ostro.config.timeline import Totals
from ostro.errors import InputError

_ALWAYS = ("loss", "lr", "grad_norm", "targets", "tokens_per_second", "fingerprint", "tokens_checksum")
_IF_ANY = ("source_losses", "loss_scale", "attempt", "skipped")


class Rollback(BaseModel):
    """A way back from a divergence. It changes only the steps after its anchor, so earlier checkpoints stay valid."""

    diverged_at: int
    anchor: int
    passed_from: int  # the data of the steps from here to `diverged_at` is not learned from; there may be none
    lr_factor: float


class GuardState(BaseModel):
    losses: list[float] = []
    log_norms: list[float] = []
    lowest_ceiling: float | None = None
    strikes: int = 0
    norm_was_outlying: bool = False
    rollbacks: list[Rollback] = []
    # The rest is kept only under `lr_factor: auto`.
    best_level: float | None = None  # the lowest mean loss over a window of steps
    near_best_at: int = 0  # the last step at which the level was near that
    high_steps: int = 0  # in a row, at which it was well above
    bad_batch_at: int = 0  # the last step of a divergence whose batch the earlier weights failed on too

    def forget_history(self) -> None:
        """Forget the recent losses and norms, when the data changes on purpose and the loss may jump."""
        self.losses, self.log_norms, self.lowest_ceiling = [], [], None
        self.best_level, self.high_steps = None, 0


class State(BaseModel):
    step: int = 0
    updates: int = 0  # Adam's count, which a skipped step does not advance
    loss_scale: float | None = None  # only in fp16
    steps_at_scale: int = 0
    ema_total: float = 0.0  # the sum of what each update counts for in the EMA; 0 while there is none
    guard: GuardState = GuardState()
    callbacks: dict[str, dict[str, Any]] = {}  # what each of a user's keeps; on the main rank


@dataclass(frozen=True)
class StepRecord:
    ledger: Totals
    loss: float
    source_losses: dict[str, float]
    targets: int
    lr: float
    grad_norm: float  # before clipping
    tokens_checksum: str  # of the step's batch
    loss_scale: float | None  # that the step ran under, in fp16
    attempt: int
    skipped: str | None  # why the weights were not updated
    diverged: bool
    fingerprint: str = ""  # of the weights after the update
    tokens_per_second: float = 0.0
    logged: dict[str, Any] = field(default_factory=dict)  # by plug-ins' modules and by callbacks; on the main rank
    samples: list[dict[str, Any]] = field(default_factory=list)  # of each prompt, if the objective reads prompts

    @property
    def step(self) -> int:
        return self.ledger.step

    def line(self) -> dict[str, Any]:
        """Return the step's line of metrics.jsonl."""
        keys = [*_ALWAYS, *(key for key in _IF_ANY if getattr(self, key))]
        return self.ledger.totals() | {key: getattr(self, key) for key in keys} | self.logged

    def log(self, values: dict[str, Any]) -> None:
        if taken := values.keys() & {*_ALWAYS, *_IF_ANY, *self.ledger.totals(), "crc", "evals", "probes"}:
            raise InputError(f"A plug-in logs `{min(taken)}`, which is one of Ostro's own keys. Choose another name.")
        self.logged.update(values)


@dataclass(frozen=True)
class TrainResult:
    """What a launch returns."""

    run_dir: str
    step: int
    steps: int
    finished: bool
    reason: str  # finished, stop-at, signal, time limit or callback
    tokens: int
    flops: int
    fingerprint: str
    loss: float | None  # of the last step
    validation: dict[str, float]  # each set's latest loss
    sample: str | None
    report: str | None
    signalled: bool = False  # asked to stop, even if too late to matter

    def __fspath__(self) -> str:
        """Return the run folder, so that a result stands for it in any other call."""
        return self.run_dir
