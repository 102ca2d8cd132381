"""The training loop, with its whole order of events."""

from ostro.train.callbacks.interface import Callback, Launch, Step
from ostro.train.checkpointing import CheckpointManager
from ostro.train.crosscheck import CrossCheck
from ostro.train.evaluator import Evaluator
from ostro.train.stopping import Stopper
from ostro.train.trainer import Trainer


def train(
    trainer: Trainer, checkpoints: CheckpointManager, evaluator: Evaluator, callbacks: Callback, stopper: Stopper
) -> str:
    """Train until there is a reason to stop, and return it. Every rank takes the same path."""
    crosscheck = CrossCheck(checkpoints.run, trainer)
    if checkpoints.resume():
        for result in evaluator.left_undone():
            callbacks.on_evaluation(result)
    else:
        checkpoints.begin()
    if reason := stopper.reason(trainer):
        return reason

    callbacks.on_start(Launch(checkpoints.run.path, trainer.state.step, trainer.steps))
    while not reason:
        callbacks.before_step(trainer.state.step + 1)
        step = Step(crosscheck.step(), trainer.whole)  # forward, backward, the guard's verdict, the update
        callbacks.on_step(step)
        if step.record.diverged:
            checkpoints.roll_back(step.record, confirm=crosscheck.enabled)
            continue
        reason = stopper.reason(trainer, asked=step.wants_stop)
        may_overrun = bool(stopper.deadline) and evaluator.has_work()
        checkpoints.save_if_due(leaving=reason is not None or may_overrun)  # first: an evaluation may be long, or fail
        if reason not in ("signal", "time limit"):
            for result in evaluator.due():
                callbacks.on_evaluation(result)
    checkpoints.finish()
    callbacks.on_end(reason)
    return reason
