"""What a launch returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainResult:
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
        """So that a result stands for its run folder in any other call."""
        return self.run_dir
