"""One launch of a run on one rank: puts the loop's parts together, runs it, and records how it ended."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress

from ostro.errors import InputError, OstroError, RunError
from ostro.plugins.loading import is_a_plugins, loaded
from ostro.progress import LogReporter, if_slow
from ostro.runs.folder import RunFolder
from ostro.runs.launches import odd_ranks
from ostro.runs.trackers.tracking import tracking
from ostro.runtime.launch import on_stop_signals
from ostro.runtime.world import World
from ostro.setup.ranks import check_memory
from ostro.train.announcing import announce_end, announce_failure
from ostro.train.callbacks.audience import Audience, LocalAudience
from ostro.train.callbacks.interface import Callback, Callbacks
from ostro.train.callbacks.on_main_rank import OnMainRank
from ostro.train.callbacks.prober import Prober
from ostro.train.callbacks.profiler import Profiler
from ostro.train.callbacks.pulse import Pulse
from ostro.train.callbacks.recorder import Recorder
from ostro.train.checkpointing import CheckpointManager
from ostro.train.evaluator import Evaluator
from ostro.train.failures import Corrupted
from ostro.train.guard import Diverged
from ostro.train.loop import train
from ostro.train.process import open_trainer
from ostro.train.restoring import describe_launch
from ostro.train.result import TrainResult
from ostro.train.stopping import Stopper
from ostro.train.trainer import Trainer

SAVE_TIMEOUT = 10  # seconds that a failing rank gives a save under way


def run_rank(
    world: World, run: RunFolder, stop_at: int | None, began: float, profile: bool, audiences: Sequence[Audience]
) -> TrainResult:
    """`audiences` are the callbacks that a script has given, on the main rank."""
    stopper = Stopper(stop_at, began, run.recipe.runtime.time_limit_minutes)
    with loaded(run.plugins, RunError):
        batches = run.batches(None if world.is_main else LogReporter())  # a machine with its own cache fills it here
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
            callbacks: list[Callback] = [prober, *_users_callbacks(trainer, audiences), Recorder(run, trainer)]
            if profile:
                callbacks.append(Profiler(run, trainer, stop_at))
            callbacks.append(Pulse(trainer))
            return _train_on_record(run, trainer, Evaluator(run, trainer, prober), Callbacks(callbacks), stopper)


def _refuse_unlike_ranks(trainer: Trainer) -> None:
    if trainer.world.size > 1 and (odd := odd_ranks(describe_launch(trainer))):
        raise InputError(
            f"The bits would depend on the ranks, as these compute unlike the rest: {'; '.join(odd[:8])}. Use devices "
            "of one kind, or runtime.arithmetic=portable in a new run."
        )


def _users_callbacks(trainer: Trainer, given: Sequence[Audience]) -> list[Callback]:
    audiences = list(given)
    if trainer.recipe.callbacks and trainer.world.is_main:
        audiences.insert(0, LocalAudience.of_recipe(trainer.recipe))
    return [OnMainRank(trainer, audiences)] if trainer.world.any(bool(audiences))[0] else []


def _train_on_record(
    run: RunFolder, trainer: Trainer, evaluator: Evaluator, callbacks: Callback, stopper: Stopper
) -> TrainResult:
    checkpoints = CheckpointManager(run, trainer)
    world = trainer.world
    try:
        reason = train(trainer, checkpoints, evaluator, callbacks, stopper)
        if reason == "finished":
            evaluator.check_ending()
        return announce_end(run, trainer, reason, *world.any(stopper.signalled))
    except Exception as error:
        with suppress(Exception):  # a save is sure to end only if every rank is here
            together = isinstance(error, Diverged | Corrupted) or world.size == 1
            checkpoints.finish(None if together else SAVE_TIMEOUT)
        if not isinstance(error, OstroError | OSError) or is_a_plugins(error):
            raise
        raise announce_failure(run, trainer, error) from None
