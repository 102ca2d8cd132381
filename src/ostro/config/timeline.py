"""What a recipe prescribes for any step, in constant time: its batch and the totals so far."""

import bisect
from dataclasses import dataclass

from ostro.config.recipe import TrainSection


@dataclass(frozen=True)
class Totals:
    """Cumulative totals after a step. They depend on the recipe alone."""

    step: int = 0
    sequences: int = 0  # drawn from the data
    tokens: int = 0
    flops: int = 0
    flops_non_embedding: int = 0

    def totals(self) -> dict[str, int]:
        """The figures that stand beside every loss."""
        return {key: getattr(self, key) for key in ("step", "tokens", "flops", "flops_non_embedding")}


@dataclass(frozen=True)
class Timeline:
    train: TrainSection
    per_sequence: Totals  # what one sequence adds
    origin: Totals  # where the run began: zeros, or the parent's totals for a fork

    def after(self, step: int) -> Totals:
        count = self._drawn(step) - self._drawn(self.origin.step)
        cost = self.per_sequence
        origin = self.origin
        return Totals(
            step,
            origin.sequences + count // self.train.demands.samples,
            origin.tokens + count * cost.tokens,
            origin.flops + count * (cost.flops + self.train.demands.flops),
            origin.flops_non_embedding + count * cost.flops_non_embedding,
        )

    def sequences(self, step: int) -> range:
        """Return the positions in the stream of sequences that a step trains on."""
        return range(self.after(step - 1).sequences, self.after(step).sequences)

    def length(self) -> int:
        """Return the run's steps: as given, or the first step that reaches its budget."""
        for unit in ("tokens", "flops"):
            if budget := getattr(self.train, unit):
                return bisect.bisect_left(range(2**62), budget, key=lambda step: getattr(self.after(step), unit))
        return self.train.steps or 1000

    def _drawn(self, step: int) -> int:
        total = start = 0
        for size, until in self.train.batch_ramp or []:
            total += size * max(0, min(step, until) - start)
            start = until
        return total + self.train.batch_size * max(0, step - start)
