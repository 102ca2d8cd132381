"""`train`: opens the run folder, then starts the ranks, or is one of them under torchrun."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.loader import Overrides, RecipeLike
from ostro.errors import InputError, OstroError
from ostro.plugins.patches import patched_by_script
from ostro.runs.folder import STATUSES, RunFolder
from ostro.runtime.launch import interruptible, launch
from ostro.runtime.worker import ask_launcher, call, run_under_torchrun, under_torchrun
from ostro.setup.opening import opened
from ostro.setup.ranks import check_ranks, check_shared, judge_ranks, processes_for
from ostro.setup.resolving import with_absolute_paths
from ostro.setup.trusting import load_trusted
from ostro.train.callbacks.audience import Audience, LocalAudience, in_launcher, serve
from ostro.train.callbacks.interface import Callback
from ostro.train.guard import Diverged
from ostro.train.result import TrainResult

if TYPE_CHECKING:
    from ostro.runtime.world import World


@dataclass(frozen=True)
class Request:
    """What a launch is asked to do, beside its recipe."""

    nproc: int | None = None
    stop_at: int | None = None
    profile: bool = False
    trust_code: bool = False
    audience: Audience | None = None  # a script's callbacks
    began: float = field(default_factory=time.time)  # which the time limit counts from

    def for_ranks(self, run_dir: Path | str) -> dict[str, Any]:
        return {"folder": str(run_dir), "stop_at": self.stop_at, "began": self.began, "profile": self.profile}


def train(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    nproc: int | None = None,
    stop_at: int | None = None,
    profile: bool = False,
    callbacks: Sequence[Callback] = (),
    trust_code: bool = False,
) -> TrainResult:
    """Train a recipe, or resume it if its run folder exists.

    `nproc` defaults to filling the cores or the GPUs, and never changes the bits. `stop_at` saves and
    returns at that step without changing the schedule. `profile` writes a trace of a few steps in the
    run folder. `callbacks` run in this process, whatever `nproc` is. `trust_code` lets a fork run the
    plug-ins of a parent that is not yours. Ctrl-C saves, and then raises `Interrupted`.
    """
    audience = LocalAudience([(type(each).__name__, each) for each in callbacks]) if callbacks else None
    request = Request(nproc, stop_at, profile, trust_code, audience)
    return interruptible(lambda: launch_training(recipe, overrides, request))


def launch_training(recipe: RecipeLike, overrides: Overrides, request: Request) -> TrainResult:
    if request.stop_at is not None and request.stop_at < 0:
        raise InputError(f"Cannot stop at step {request.stop_at}: steps count from 0.")
    if under_torchrun():
        return TrainResult(**run_under_torchrun(lambda world: train_as_rank(world, recipe, overrides, request)))
    with _opened_run(recipe, overrides, request) as run:
        processes, arguments = processes_for(run.recipe, request.nproc), request.for_ranks(run.path)
        judge_ranks(run.recipe, processes, processes)
        if processes == 1:
            return TrainResult(**launch(train_rank, arguments | {"audience": request.audience}, 1))
        if patched := patched_by_script():
            raise InputError(
                f"This script has replaced {patched[0]}, which {processes} new processes would not see. Register the "
                "change in a plug-in with `ostro.extend`, and list that under `plugins`."
            )
        answer = partial(serve, request.audience) if request.audience else None
        return TrainResult(**launch(train_rank, arguments | {"asks_launcher": bool(answer)}, processes, answer))


def train_as_rank(
    world: "World", recipe: RecipeLike, overrides: Overrides = (), request: Request | None = None
) -> dict[str, Any]:
    """`train` for processes that someone else has started. The main rank prepares while the others wait."""
    request = request or Request()

    def meet(folder: Path | None = None) -> Path:
        check_shared(shared := Path(world.broadcast(folder and str(folder))), world)
        return shared

    with ExitStack() as stack:
        if world.is_main:
            if request.nproc not in (None, world.size):
                raise InputError(f"torchrun has started {world.size} processes. Leave --nproc out.")
            run = stack.enter_context(_opened_run(recipe, overrides, replace(request, nproc=world.size), meet))
            judge_ranks(run.recipe, world.size, world.local_size)
        folder = run.path if world.is_main else meet()
        world.barrier()
        return call(train_rank, world, request.for_ranks(folder) | {"audience": request.audience})


@contextmanager
def _opened_run(
    recipe: RecipeLike, overrides: Overrides, request: Request, on_claimed: Callable[[Path], object] | None = None
) -> Iterator[RunFolder]:
    loaded = with_absolute_paths(load_trusted(recipe, overrides, request.trust_code))
    if request.nproc is not None:
        check_ranks(loaded, request.nproc)
    run = RunFolder(loaded.run_dir or "")
    with run.claimed():
        if on_claimed:
            on_claimed(run.path)
        with opened(run, loaded), _failure_on_record(run):
            yield run


def train_rank(
    world: "World",
    folder: str,
    stop_at: int | None,
    began: float,
    profile: bool,
    audience: Audience | None = None,
    asks_launcher: bool = False,
) -> dict[str, Any]:
    """What each rank runs. The main one then writes the report, if the launch has changed the run's status."""
    from ostro.report.run_page import write_own_report  # these import torch, which a launcher does without
    from ostro.train.rank import run_rank

    run, audience = RunFolder(folder), in_launcher(ask_launcher) if asks_launcher else audience

    def endings() -> int:
        return sum(event["event"] in STATUSES[1:] for event in run.events.undamaged()) if world.is_main else 0

    before = endings()
    try:
        result = run_rank(world, run, stop_at, began, profile, [audience] if audience and world.is_main else [])
    except OstroError as error:
        if endings() > before:
            write_own_report(run)
        if isinstance(error, Diverged):
            world.barrier()  # the first rank to fail ends the others, and the main one may still be writing
        raise
    if endings() > before:
        write_own_report(run)
    page = run.path / "report.html"
    return asdict(result) | {"report": str(page) if page.exists() else None}


@contextmanager
def _failure_on_record(run: RunFolder) -> Iterator[None]:
    """For what the ranks cannot record themselves: a bug, a rank that was killed, or memory that ran out."""
    try:
        yield
    except Exception as error:
        from ostro.report.run_page import write_own_report

        with suppress(OSError):
            if not isinstance(error, InputError) and run.status() == "start":
                run.events.cut_after(None)
                step = (run.metrics.last() or {"step": run.timeline.origin.step})["step"]
                run.record_event("failure", step, error=str(error))
                write_own_report(run)
        raise
