"""The training loop. Whatever watches a run consumes its records."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from ostro.train.state import Rollback, StepRecord
from ostro.train.trainer import Trainer


def train_steps(
    trainer: Trainer,
    rewind: Callable[[list[Rollback]], None],
    around: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> Iterator[StepRecord]:
    """Train to the recipe's last step.

    `rewind` gets every rollback so far, and restores any checkpoint at or before the last one's anchor:
    from an earlier one, the loop simply arrives at the anchor again. `around(step)` encloses each step.
    """
    while trainer.state.step < trainer.steps:
        with around(trainer.state.step + 1):
            record = trainer.step()
        yield record
        if record.diverged:
            state = trainer.state.guard
            rollbacks = [*state.rollbacks, trainer.guard.plan_rollback(state, record.step, record.skipped)]
            rewind(rollbacks)
            trainer.state.guard.rollbacks = rollbacks
