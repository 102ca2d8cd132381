"""`train`: opens the run folder, then starts the ranks, or is one of them under torchrun."""

import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import Recipe
from ostro.errors import InputError, OstroError, RankFailure, RunError
from ostro.plugins.loading import patched_by_script
from ostro.progress import SAVE, activity
from ostro.runs import events
from ostro.runs.events import Device, faulty_devices, open_corruptions
from ostro.runs.folder import STATUSES, RunFolder, Superseded
from ostro.runs.journal import Record
from ostro.runs.mirror import mirroring, restore_from_mirror
from ostro.runs.shared_steps import share_steps
from ostro.runtime import machine
from ostro.runtime.launch import interruptible, launch, launch_workers
from ostro.runtime.watchdog import Watchdog, beating, clear_beats, ending_this_process
from ostro.runtime.worker import ask_launcher, call, job_began, restarts_so_far, run_under_torchrun, under_torchrun
from ostro.setup.opening import opened
from ostro.setup.ranks import check_machines, check_ranks, check_shared, judge_ranks, min_ranks, processes_for
from ostro.setup.resolving import with_absolute_paths
from ostro.setup.trusting import load_trusted
from ostro.tools.text import Lines, cell, short_path
from ostro.train.callbacks import Callback, CallbackRunner, LocalRunner, in_launcher, serve
from ostro.train.guard import Corrupted, Diverged, record_failure
from ostro.train.state import TrainResult
from ostro.urls import known_secrets

if TYPE_CHECKING:
    from ostro.runtime.world import World

log = logging.getLogger("ostro")
MISTAKE_FILE = "OSTRO_MISTAKE_FILE"  # made on an InputError, since torchrun exits with 1 whatever the failure
MAX_BLAMES = 2  # failures in a row of one rank, after which the run goes on without it
REFEREES = 3  # copies of the model that it takes for a majority


@dataclass(frozen=True)
class LaunchOptions:
    """The options of one launch that are not part of its recipe."""

    nproc: int | None = None
    stop_at: int | None = None
    profile: bool = False
    trust_code: bool = False
    runner: CallbackRunner | None = None  # a script's callbacks
    restarts: int = 0
    began: float = field(default_factory=time.time)  # which the time limit counts from
    recompute_from: int | None = None
    peers: Sequence[str] = ()  # a sweep's runs that may have steps in common with this one
    branch_steps: Sequence[int] = ()  # at which they part from it

    def for_ranks(self, run: RunFolder) -> dict[str, Any]:
        folder = {"folder": str(run.path), "writer": run.writer}
        return folder | {"stop_at": self.stop_at, "began": self.began, "profile": self.profile}


def train(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    nproc: int | None = None,
    stop_at: int | None = None,
    profile: bool = False,
    restarts: int = 0,
    callbacks: Sequence[Callback] = (),
    trust_code: bool = False,
    recompute_from: int | None = None,
) -> TrainResult:
    """Train a recipe, or resume it if its run folder exists.

    `nproc` defaults to filling the cores or the GPUs, and never changes the bits. `stop_at` saves and
    returns at that step without changing the schedule. `profile` writes a trace of a few steps in the
    run folder. `restarts` is how often to resume after a rank has died, hung or computed wrongly.
    `callbacks` run in this process, whatever `nproc` is. `trust_code` lets a fork run the
    plug-ins of a parent that is not yours. After silent corruption, `recompute_from` is a step whose checkpoint you
    trust. Ctrl-C saves, and then raises `Interrupted`.
    """
    runner = LocalRunner([(type(each).__name__, each) for each in callbacks]) if callbacks else None
    request = LaunchOptions(nproc, stop_at, profile, trust_code, runner, restarts, recompute_from=recompute_from)
    return interruptible(lambda: launch_training(recipe, overrides, request))


def launch_training(recipe: RecipeLike, overrides: Overrides, request: LaunchOptions) -> TrainResult:
    if request.stop_at is not None and request.stop_at < 0:
        raise InputError(f"Cannot stop at step {request.stop_at}: steps count from 0.")
    if request.restarts < 0:
        raise InputError(f"The number of restarts is at least 0, not {request.restarts}.")
    if under_torchrun():
        return _join_torchrun(recipe, overrides, request)
    with _opened_run(recipe, overrides, request) as run:
        processes = processes_for(run.recipe, request.nproc)
        judge_ranks(run.recipe, processes, processes)
        if processes == 1 and not request.restarts and not faulty_devices(run):
            arguments = request.for_ranks(run) | {"runner": request.runner, "watches": True}
            return TrainResult(**launch(train_rank, arguments, 1))
        if patched := patched_by_script():
            raise InputError(
                f"This script has replaced {patched[0]}, which {processes} new processes would not see. Register the "
                "change in a plug-in with `ostro.extend`, and list that under `plugins`."
            )
        restarts = LocalRestarts(run, processes, request.restarts)
        return TrainResult(**restarts.until_done(partial(_launch_watched, run, request)))


def _launch_watched(run: RunFolder, request: LaunchOptions, local_ranks: list[int]) -> dict[str, Any]:
    answer = partial(serve, request.runner) if request.runner else None
    arguments = request.for_ranks(run) | {"asks_launcher": bool(answer)}
    try:
        watchdog = Watchdog(run.path, run.recipe.runtime.stall_minutes)
        with _failure_on_record(run):
            return launch_workers(train_rank, arguments, local_ranks, answer, watchdog)
    finally:
        clear_beats(run.path)


def _join_torchrun(recipe: RecipeLike, overrides: Overrides, request: LaunchOptions) -> TrainResult:
    if request.restarts:
        raise InputError(f"torchrun does the restarting. Give it --max-restarts {request.restarts}, and not Ostro.")

    def choose(places: list[Any]) -> list[int]:
        return sound_ranks(load_trusted(recipe, overrides, request.trust_code), [Device(*each) for each in places])

    def work(world: "World") -> dict[str, Any]:
        if world.is_main and (mark := os.environ.get(MISTAKE_FILE)):
            Path(mark).unlink(missing_ok=True)  # an earlier start's
        return train_as_rank(world, recipe, overrides, replace(request, began=job_began(request.began)))

    try:
        return TrainResult(**run_under_torchrun(work, choose, is_watched=True))
    except InputError:
        if mark := os.environ.get(MISTAKE_FILE):
            Path(mark).touch()
        raise


def train_as_rank(
    world: "World", recipe: RecipeLike, overrides: Overrides = (), request: LaunchOptions | None = None
) -> dict[str, Any]:
    """Run `train` in processes that are already started. The main rank opens the run while the others wait."""
    request = request or LaunchOptions()

    def meet(run: RunFolder | None = None) -> RunFolder:
        shared = RunFolder(*world.broadcast_json(run and [str(run.path), run.writer]))
        os.environ.update(world.broadcast_json(known_secrets()))  # a machine with its own cache downloads too
        check_shared(shared.path, world)
        return shared

    with ExitStack() as stack:
        with world.watching_main():
            machines = world.gather_on_main([os.uname().nodename, machine.gpus(), world.local_size])
            if world.is_main:
                if request.nproc not in (None, world.size):
                    raise InputError(f"torchrun has started {world.size} processes. Leave --nproc out.")
                request = replace(request, nproc=world.size)
                run = stack.enter_context(_opened_run(recipe, overrides, request, meet, machines))
                judge_ranks(run.recipe, world.size, world.local_size)
                note_torchruns_restart(run, world.size)
            else:
                run = meet()
        return call(train_rank, world, request.for_ranks(run) | {"runner": request.runner, "watches": True})


@contextmanager
def _opened_run(
    recipe: RecipeLike,
    overrides: Overrides,
    request: LaunchOptions,
    on_claimed: Callable[[RunFolder], object] | None = None,
    machines: Sequence[Any] = (),
) -> Iterator[RunFolder]:
    loaded = with_absolute_paths(load_trusted(recipe, overrides, request.trust_code))
    if request.nproc is not None:
        check_ranks(loaded, request.nproc)
    check_machines(loaded, machines)
    run = RunFolder(loaded.run_dir or "")
    with run.claimed():
        if on_claimed:
            on_claimed(run)
        clear_beats(run.path)
        restore_from_mirror(run, loaded)
        with opened(run, loaded), mirroring(run), _report_after_failure(run), _failure_on_record(run):
            if request.recompute_from is not None and open_corruptions(run):
                run.record_event("trusted", run.checkpoints.exactly(request.recompute_from).step)
            if request.peers:
                share_steps(run, request.peers, request.branch_steps)
            yield run


def train_rank(
    world: "World",
    folder: str,
    writer: str,
    stop_at: int | None,
    began: float,
    profile: bool,
    runner: CallbackRunner | None = None,
    asks_launcher: bool = False,
    watches: bool = False,
) -> dict[str, Any]:
    """Train on one rank. The main rank then writes the report, if the launch has changed the run's status."""
    from ostro.tools.report.run_page import write_own_report  # these import torch, which a launcher does without
    from ostro.train.loop import run_rank

    run = RunFolder(folder, writer)
    runner = in_launcher(ask_launcher) if asks_launcher else runner

    def endings() -> int:
        if not world.is_main:
            return 0
        return sum(1 for event in run.events.undamaged() if event["event"] in STATUSES[1:])

    def report_if_ended() -> None:
        activity.wait_for(SAVE)
        if endings() > before:
            write_own_report(run)

    before = endings()
    with (
        beating(run.path, world.rank, run.recipe.runtime.stall_minutes),
        _watching_itself(run, world) if watches else nullcontext(),
    ):
        try:
            result = run_rank(world, run, stop_at, began, profile, [runner] if runner and world.is_main else [])
        except (RankFailure, Superseded):
            raise  # at once, and with nothing more written
        except OstroError as error:
            report_if_ended()
            if isinstance(error, Diverged | Corrupted):
                world.barrier()  # the first rank to fail ends the others, and the main one may still be writing
            raise
        report_if_ended()
    page = run.path / "report.html"
    return asdict(result) | {"report": str(page) if page.exists() else None}


@contextmanager
def _watching_itself(run: RunFolder, world: "World") -> Iterator[None]:
    """Watch for hangs when there is no launcher: on the first rank, and on the last in case the first is frozen."""

    def last_words(failure: RankFailure) -> None:
        record_failure(run, failure)
        log.critical("Error: %s", failure)

    with ExitStack() as stack:
        if world.rank in (0, world.size - 1):
            watchdog = Watchdog(run.path, run.recipe.runtime.stall_minutes, leniency=1 if world.is_main else 2)
            stack.enter_context(watchdog.watching(stack.enter_context(ending_this_process(last_words))))
        yield


@contextmanager
def _failure_on_record(run: RunFolder) -> Iterator[None]:
    """Record the failures that the ranks cannot: a bug, a rank that was killed, or memory that ran out."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError):
            record_failure(run, error)
        raise


@contextmanager
def _report_after_failure(run: RunFolder) -> Iterator[None]:
    """Write the report once after the last failure, and not for each failure that a restart follows."""
    before = run.last_status_event()
    try:
        yield
    except Exception:
        from ostro.tools.report.run_page import write_own_report

        with suppress(OSError, Superseded):
            run.check_writer()
            page = run.path / "report.html"
            last = run.last_status_event()
            is_stale = not page.exists() or page.stat().st_mtime_ns < run.events.path.stat().st_mtime_ns
            if last and last != before and is_stale:
                write_own_report(run)
        raise


class LocalRestarts:
    """Restarts a run on this machine after a rank has died, hung or computed wrongly.

    Ranks are known by their local rank, which chooses their GPU, and which stays as others are left out.
    """

    def __init__(self, run: RunFolder, processes: int, allowed: int) -> None:
        self.run = run
        self.allowed = allowed
        self._wanted = self._asked = processes
        self._blamed: list[int | None] = []
        self._dropped: set[int] = set()
        self._restarts: list[Record] = []

    def until_done(self, attempt: Callable[[list[int]], Any]) -> Any:
        local_ranks = self._local_ranks()
        if not local_ranks:
            raise RunError(f"Too few devices are left that have not computed wrongly in {self.run.path}. Use others.")
        while True:
            try:
                return attempt(local_ranks)
            except RunError as error:
                if len(self._restarts) == self.allowed or error.after_signal:
                    raise
                self._note_failure(error, local_ranks)
                local_ranks = self._local_ranks()
                obstacle = events.obstacle_to_restart(self.run, self._restarts, len(local_ranks))
                if obstacle or not local_ranks:
                    log.warning("Not restarting: %s.", obstacle or "too few sound devices are left")
                    raise
                self._restarts.append(events.record_restart(self.run, len(local_ranks)))
                count = f"{len(self._restarts)} of {self.allowed}"
                log.warning("%s\nRestart %s, on %d process(es).", error, count, len(local_ranks))

    def _note_failure(self, error: RunError, local_ranks: list[int]) -> None:
        rank = error.rank if isinstance(error, RankFailure) else None
        self._blamed.append(None if rank is None else local_ranks[rank])
        if events.last_failure(self.run).get("cause") == "corruption":
            if any(not event["decided"] for event in events.open_corruptions(self.run)):
                self._wanted = max(self._asked, REFEREES * min_ranks(self.run.recipe))
        elif rank is not None and self._blamed[-MAX_BLAMES:] == [local_ranks[rank]] * MAX_BLAMES:
            self._dropped.add(local_ranks[rank])
            if self._local_ranks():
                log.warning("Rank %d has failed %d times in a row, and is left out.", rank, MAX_BLAMES)
            else:
                self._dropped.remove(local_ranks[rank])

    def _local_ranks(self) -> list[int]:
        """Choose the local ranks to launch. A spare GPU replaces a faulty one; a CPU run shrinks as far as it can."""
        recipe = self.run.recipe
        host = os.uname().nodename
        faulty = events.faulty_devices(self.run)
        places = range(max(machine.gpus(), self._wanted + len(faulty)) if faulty else 0)
        left_out = self._dropped | {at for at in places if Device(host, at, machine.gpu_uuid(at)).is_among(faulty)}
        least = min_ranks(recipe)
        if recipe.runtime.device == "cuda":
            room = max(machine.gpus(), self._asked)
        else:
            room = max(self._wanted, least + len(left_out))
        sound = [local_rank for local_rank in range(room) if local_rank not in left_out][: self._wanted]
        return sound[: len(sound) // least * least]


def sound_ranks(recipe: Recipe, devices: list[Device]) -> list[int]:
    """Choose which of torchrun's ranks train. As nodes come and go, a few may be too many for the layout."""
    faulty = events.faulty_devices(RunFolder(recipe.run_dir or ""))
    least = min_ranks(recipe)
    sound = [rank for rank, device in enumerate(devices) if not device.is_among(faulty)]
    if len(sound) < len(devices):
        names = ", ".join(f"local rank {each.local_rank} on {each.host}" for each in devices if each.is_among(faulty))
        if len(sound) < least:
            raise RunError(f"Too few devices are left, without those that have computed wrongly: {names}.")
        hosts = {each.host for each in devices if each.is_among(faulty)}
        elsewhere = [rank for rank in sound if devices[rank].host not in hosts]
        if len(elsewhere) >= least:  # a hole in a node would shift all later groups across nodes
            sound, names = elsewhere, f"{names}, with the rest of that node"
        log.warning("Leaving out what has computed wrongly in this run: %s.", names)
    elif not int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        return sound
    return sound[: len(sound) // least * least] or sound


def note_torchruns_restart(run: RunFolder, processes: int) -> None:
    """Record a restart by torchrun, or refuse a futile one before any work: torchrun restarts after any failure."""
    if not under_torchrun() or not (count := restarts_so_far()) or not run.has_begun():
        return
    job = os.environ["TORCHELASTIC_RUN_ID"]
    earlier = [event for event in run.events.undamaged() if event["event"] == "restart" and event["job"] == job]
    if obstacle := events.obstacle_to_restart(run, earlier[-count:], processes):
        raise RunError(f"Not restarting: {obstacle}. {events.last_failure(run).get('error', '')}".strip())
    events.record_restart(run, processes, job)


def describe(result: TrainResult) -> Lines:
    run = shlex.quote(short_path(result.run_dir))
    if not result.finished:
        yield f"Saved at step {result.step} of {result.steps} ({result.reason}). To go on: ostro train {run}"
        return
    yield f"Finished {result.steps:,} steps: {result.tokens:,} tokens and {result.flops:.3g} FLOPs."
    yield f"Fingerprint of the weights: {result.fingerprint}"
    for name, loss in result.validation.items():
        yield f"Validation loss ({name}): {cell(loss)}"
    if result.sample:
        yield "\nA sample:"
        yield from (f"    {line}" for line in result.sample.split("\n"))
    yield "\nTry next:"
    if result.report:
        yield f"  open {shlex.quote(short_path(result.report))} in a browser"
    has_chats = any(source.chat for source in RunFolder(result.run_dir).recipe.data.train)
    yield f'  ostro generate {run} {"--chat" if has_chats else "--prompt"} "..."'
    yield f"  ostro export {run} {shlex.quote(Path(result.run_dir).name + '-model')}"
    if Path(result.run_dir).name == "quickstart":
        yield "  ostro train quickstart data.train=my-text.txt run_dir=runs/mine"
