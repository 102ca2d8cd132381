"""The training loop, the reasons for it to end, and the launch of one rank around it."""

import logging
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from ostro.errors import InputError, OstroError, RunError
from ostro.evals.rewards import BadReward
from ostro.plugins.loading import is_a_plugins, loaded
from ostro.progress import SAVE, activity, if_slow, muted
from ostro.runs.events import odd_ranks
from ostro.runs.folder import RunFolder
from ostro.runs.trackers import tracking
from ostro.runtime.launch import on_stop_signals
from ostro.runtime.world import World
from ostro.setup.ranks import check_memory
from ostro.train.callbacks import Callback, CallbackRunner, Launch, LocalRunner, Step
from ostro.train.checkpointing import CheckpointManager
from ostro.train.evaluator import Evaluator
from ostro.train.guard import Corrupted, Diverged
from ostro.train.monitors import IdleParameters, OnMainRank, Profiler, Recorder, announce_end, announce_failure
from ostro.train.probing import Prober
from ostro.train.restoring import describe_launch
from ostro.train.sdc import CrossCheck
from ostro.train.state import TrainResult
from ostro.train.trainer import Trainer, open_trainer

log = logging.getLogger("ostro")
SAVE_TIMEOUT = 10  # seconds that a failing rank gives a save under way


def train(
    checkpoints: CheckpointManager, evaluator: Evaluator, callbacks: Sequence[Callback], stopper: "Stopper"
) -> str:
    """Train until there is a reason to stop, and return it. Every rank takes the same path."""

    def notify(hook: str, value: object) -> None:
        for callback in callbacks:
            getattr(callback, hook)(value)

    run, trainer = checkpoints.run, checkpoints.trainer
    crosscheck = CrossCheck(run, trainer)
    if checkpoints.resume():
        for result in evaluator.left_undone():
            notify("on_evaluation", result)
    else:
        checkpoints.begin()
    if reason := stopper.reason(trainer):
        return reason

    notify("on_start", Launch(run.path, trainer.state.step, trainer.steps))
    activity.wait_for(None)  # the start is over, and with it the watchdog's longer limit
    while not reason:
        notify("before_step", trainer.state.step + 1)
        batch = trainer.next_batch()
        losses = crosscheck.forward_backward(batch) if crosscheck.is_due(batch) else trainer.forward_backward(batch)
        verdict = trainer.judge(batch, losses)
        crosscheck.confirm_skip(batch, losses, verdict)
        step = Step(trainer.update(verdict), trainer.whole)
        notify("on_step", step)
        if step.record.diverged:
            checkpoints.roll_back(step.record, confirm=crosscheck.enabled)
            continue
        reason = stopper.reason(trainer, asked=step.wants_stop)
        may_overrun = bool(stopper.deadline) and evaluator.has_work()
        checkpoints.save_if_due(leaving=reason is not None or may_overrun)  # first: an evaluation may be long, or fail
        if reason not in ("signal", "time limit"):
            for result in evaluator.due():
                notify("on_evaluation", result)
    checkpoints.finish()
    notify("on_end", reason)
    activity.wait_for(SAVE)  # of the trackers and the report
    return reason


class Stopper:
    """Decides when a launch ends: at its last step, or on a signal, a time limit or a callback's wish."""

    def __init__(self, stop_at: int | None, began: float, minutes: float | None) -> None:
        self.stop_at = stop_at
        self.deadline = minutes and began + 60 * minutes
        self.signalled = False

    def on_signal(self, number: int) -> None:
        if self.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signalled:  # from a thread, since the signal may have come in the middle of a message
            words = "Asked to stop: saving after this step. Ctrl-C again exits without saving."
            threading.Thread(target=log.info, args=[words], daemon=True).start()
        self.signalled = True

    def reason(self, trainer: Trainer, asked: bool = False) -> str | None:
        """Return the reason to stop, or None, the same on every rank. `asked` is a callback's wish."""
        late = bool(self.deadline and time.time() > self.deadline)
        reasons = dict(zip(("signal", "time limit", "callback"), trainer.world.any(self.signalled, late, asked)))
        if trainer.state.step >= trainer.steps:
            return "finished"
        if self.stop_at is not None and trainer.state.step >= self.stop_at:
            return "stop-at"
        return next((reason for reason, holds in reasons.items() if holds), None)


def run_rank(
    world: World, run: RunFolder, stop_at: int | None, began: float, profile: bool, runners: Sequence[CallbackRunner]
) -> TrainResult:
    """Run one launch on this rank: put the loop's parts together, train, and record how it ended.

    `runners` are the callbacks that a script has given, on the main rank.
    """
    stopper = Stopper(stop_at, began, run.recipe.runtime.time_limit_minutes)
    with loaded(run.plugins, RunError):
        with muted():  # the launcher has said how the files are read
            batches = run.batches()  # a machine with its own cache fills it here
        with if_slow("Waiting for the other ranks to open the data.", 10):
            world.barrier()
        check_memory(run.recipe, world.size, world.local_size, warns=world.is_main)
        with (
            on_stop_signals(stopper.on_signal),
            open_trainer(run.recipe, batches, world) as trainer,
            tracking(run) if world.is_main else nullcontext(),
        ):
            _refuse_unlike_ranks(trainer)
            prober = Prober(run, trainer)
            callbacks: list[Callback] = [prober, *_users_callbacks(trainer, runners), Recorder(run, trainer)]
            if run.recipe.plugins:
                callbacks.append(IdleParameters(trainer))
            if profile:
                callbacks.append(Profiler(run, trainer, stop_at))
            for layer in trainer.model.layers[:1]:  # so that a long step or evaluation shows its progress
                layer.register_forward_pre_hook(activity.mark_pass)
            return _train_on_record(run, trainer, Evaluator(run, trainer, prober), callbacks, stopper)


def _refuse_unlike_ranks(trainer: Trainer) -> None:
    if trainer.world.size > 1 and (odd := odd_ranks(describe_launch(trainer))):
        raise InputError(
            f"The bits would depend on the ranks, as these compute unlike the rest: {'; '.join(odd[:8])}. Use devices "
            "of one kind, or runtime.arithmetic=portable in a new run."
        )


def _users_callbacks(trainer: Trainer, given: Sequence[CallbackRunner]) -> list[Callback]:
    runners = list(given)
    if trainer.recipe.callbacks and trainer.world.is_main:
        runners.insert(0, LocalRunner.of_recipe(trainer.recipe))
    return [OnMainRank(trainer, runners)] if trainer.world.any(bool(runners))[0] else []


def _train_on_record(
    run: RunFolder, trainer: Trainer, evaluator: Evaluator, callbacks: Sequence[Callback], stopper: Stopper
) -> TrainResult:
    checkpoints = CheckpointManager(run, trainer)
    world = trainer.world
    try:
        reason = train(checkpoints, evaluator, callbacks, stopper)
        if reason == "finished":
            evaluator.check_ending()
        return announce_end(run, trainer, reason, *world.any(stopper.signalled))
    except Exception as error:
        with suppress(Exception):  # a save is sure to end only if every rank is here
            together = isinstance(error, Diverged | Corrupted | BadReward) or world.size == 1
            if isinstance(error, BadReward) and world.broadcast(run.last_step()) == trainer.state.step:
                checkpoints.save()
            checkpoints.finish(None if together else SAVE_TIMEOUT)
        if not isinstance(error, OstroError | OSError) or is_a_plugins(error):
            raise
        raise announce_failure(run, trainer, error) from None
