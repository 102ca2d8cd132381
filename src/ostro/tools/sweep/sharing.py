"""What a sweep's runs share: their common steps, and a machine's GPUs or cores."""

import logging
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ostro.config.presets import PRESETS
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.config.timeline import Totals
from ostro.errors import InputError
from ostro.parallel.estimate import choose_layout, memory_per_rank
from ostro.plugins.loading import loaded
from ostro.runs.events import saved_step
from ostro.runs.folder import RunFolder
from ostro.runs.shared_steps import Course, family_of
from ostro.runtime import machine
from ostro.runtime.launch import launch_workers, on_stop_signals
from ostro.setup.forking import named_point
from ostro.setup.ranks import micro_batches, min_ranks
from ostro.setup.resolving import find_tokenizer, resolve, resolve_model, resolve_objective
from ostro.setup.tuning import local_hardware
from ostro.tools.sweep.grid import GridPoint
from ostro.tools.train import LaunchOptions, train_as_rank
from ostro.train.state import TrainResult

if TYPE_CHECKING:
    from ostro.runtime.world import World

log = logging.getLogger("ostro")
MAX_MEMORY_SHARE = 0.7  # of a device's: the need is only an estimate, and nobody asked for a close fit
Attend = Callable[[int, Callable[[], TrainResult]], bool]  # a point's index and its training -> whether to go on


@dataclass(frozen=True)
class Sharing:
    jobs: int  # runs at a time
    processes: list[int]  # of each run

    def local_ranks(self, job: int, run: int) -> range:
        """Return the local ranks of one run in one job's slot. They choose its GPUs."""
        first = job * max(self.processes)
        return range(first, first + self.processes[run])


def share_out(recipes: list[Recipe], nproc: int | None, jobs: int | None) -> Sharing | None:
    """Divide the machine among runs, or return None for one at a time. The threads, and so the bits, are unchanged."""
    if jobs is not None and jobs < 1:
        raise InputError(f"The number of jobs must be at least 1, not {jobs}.")
    if len(recipes) == 1 or jobs == 1 or (nproc and not jobs):
        return None
    vocabularies: dict[str, int] = {}
    runs = [_as_resolved(recipe, vocabularies) for recipe in recipes]
    on_gpu = any(run.runtime.device == "cuda" for run in runs)
    threads = max(run.runtime.threads for run in runs)
    room = machine.gpus() if on_gpu else machine.cores() // threads
    fewest = nproc or max(map(min_ranks, runs))
    if jobs is None:
        counts = range(min(len(runs), room // fewest), 1, -1)
        jobs = next((n for n in counts if all(_fits(run, _processes(run, room // n), n) for run in runs)), 1)
    if (jobs := min(jobs, len(runs))) == 1:
        return None
    if jobs * fewest > room and on_gpu:
        raise InputError(f"{jobs} jobs of {fewest} process(es) need {jobs * fewest} GPUs, and there are {room}.")
    return Sharing(jobs, [nproc or _processes(run, room // jobs) for run in runs])


def with_one_precision(recipes: list[Recipe]) -> list[Recipe]:
    """Keep `auto` from training a sweep's small runs in fp32 and its large ones in bf16, which would blur a comparison.

    Runs that have begun decide. Otherwise it is bf16, unless other people's models may not take that.
    """
    left_open = [each for each in recipes if each.train.precision == "auto" and each.runtime.arithmetic == "native"]
    if len(left_open) < 2:
        return recipes
    vocabularies: dict[str, int] = {}
    chosen = [_as_resolved(recipe, vocabularies).train.precision for recipe in left_open]
    if set(chosen) != {"fp32", "bf16"}:
        return recipes
    has_begun = [RunFolder(recipe.run_dir or "").has_begun() for recipe in left_open]
    are_own = all(recipe.model.is_built_in and not recipe.model.plugin_parts for recipe in left_open)
    precision = next(compress(chosen, has_begun), "bf16" if are_own else "fp32")
    log.info("All of the sweep's runs train in %s, so that they compare.", precision)
    waiting = [recipe for recipe, begun in zip(left_open, has_begun) if not begun]
    return [each.with_values({"train.precision": precision}) if each in waiting else each for each in recipes]


def _processes(run: ResolvedRecipe, room: int) -> int:
    useful = min(room, micro_batches(run) * run.parallel.ranks_per_model)
    return max(1, useful // min_ranks(run)) * min_ranks(run)


def _fits(run: ResolvedRecipe, processes: int, jobs: int) -> bool:
    there = machine.memory(run.runtime.device)
    layout = choose_layout(run, processes, processes, there if run.runtime.device == "cuda" else there // processes)
    needed = memory_per_rank(run.model_copy(update={"parallel": layout}), processes, layout.shard)
    if run.runtime.device != "cuda":
        return jobs * processes * needed.total <= MAX_MEMORY_SHARE * there
    fits_the_host = jobs * processes * needed.offloaded <= MAX_MEMORY_SHARE * machine.memory("cpu")
    return fits_the_host and needed.total <= MAX_MEMORY_SHARE * there


def _as_resolved(recipe: Recipe, vocabularies: dict[str, int]) -> ResolvedRecipe:
    """Resolve a recipe far enough to know its threads and its memory."""
    with suppress(InputError):  # which its own launch will tell
        if (run := RunFolder(recipe.run_dir or "")).has_begun():
            return run.recipe
    is_known = recipe.model.vocab_size or recipe.model.start_from
    key = repr(recipe.tokenizer)
    if not is_known and key not in vocabularies:
        vocabularies[key] = _vocabulary(recipe)
    with loaded(recipe.plugins):
        recipe = resolve_objective(resolve_model(recipe, None if is_known else vocabularies[key]))
    with suppress(InputError):
        if recipe.fork:
            parent = RunFolder(named_point(recipe)[0]).recipe
            return resolve(recipe, local_hardware(recipe), _origin_of(recipe), parent=parent)
    return resolve(recipe.with_values({"optim.warmup_from": 0}), local_hardware(recipe))


def _origin_of(recipe: Recipe) -> Totals:
    if not recipe.fork:
        return Totals()
    path, step = named_point(recipe)
    parent = RunFolder.existing(path)
    return parent.timeline.after((saved_step(parent) or 0) if step is None else step)


class Branch(NamedTuple):
    """A run's place among those that it may share steps with. It only saves work: each launch checks for itself."""

    peers: list[str] = []
    branch_steps: list[int] = []
    follows: tuple[int, int] | None = None  # the earlier run that it has most in common with, and up to which step


def branches_of(recipes: list[Recipe]) -> list[Branch]:
    """Find the steps that the runs have in common. In the grid's order, the first that needs a step trains it."""
    families, vocabularies = defaultdict(list), dict[str, int]()
    for index, recipe in enumerate(recipes):
        families[family_of(recipe)].append(index)
    found = [Branch()] * len(recipes)
    for members in (each for each in families.values() if each[1:]):
        courses = {}
        for index in members:
            with suppress(InputError):  # which its own launch will tell
                recipe = recipes[index]
                resolved = _as_resolved(recipe, vocabularies).model_copy(update={"plugins": recipe.plugins})
                courses[index] = Course(resolved, _origin_of(recipe).step)
        for index, own in courses.items():
            others = {other: course for other, course in courses.items() if other != index}
            earlier = [(other, own.common(course)) for other, course in others.items() if other < index]
            follows = max((pair for pair in earlier if pair[1] > own.origin), key=itemgetter(1), default=None)
            peers = [str(Path(recipes[other].run_dir or "").absolute()) for other in others]
            found[index] = Branch(peers, own.branch_steps(list(others.values())), follows)
        optim = recipes[members[0]].optim
        warmups = {each.recipe.optim.warmup_steps for each in courses.values()}
        if optim.holds_the_peak and optim.warmup_steps == "auto" and len(warmups) > 1:
            log.info("With one optim.warmup_steps for all lengths, these runs would share their common steps.")
    return found


def _vocabulary(recipe: Recipe) -> int:
    if recipe.tokenizer.train:
        return recipe.tokenizer.train.vocab_size
    return find_tokenizer(recipe).size if recipe.tokenizer.path else PRESETS["gpt2-small"]["vocab_size"]


class SideBySide:
    """Trains several runs at once, each in processes of its own. A thread of this one looks after each job."""

    def __init__(
        self,
        points: list[GridPoint],
        branches: list[Branch],
        recipe_of: Callable[[GridPoint], Recipe],
        sharing: Sharing,
        began: float,
    ) -> None:
        self.branches = branches
        self.points = points
        self.recipe_of = recipe_of
        self.sharing = sharing
        self.began = began
        self._waiting = list(range(len(points)))
        self._ended: set[int] = set()
        self._choosing = threading.Lock()
        self._workers: dict[int, list[subprocess.Popen[str]]] = {}  # by job
        self._current = threading.local()
        self._ending = False
        self._signals: list[int] = []

    def run(self, attend: Attend) -> None:
        """Train the runs in the grid's order. A signal reaches all that are under way, and no other begins."""
        with self._naming_messages(), on_stop_signals(self._on_signal), ThreadPoolExecutor(self.sharing.jobs) as pool:
            try:
                for job in [pool.submit(self._work, job, attend) for job in range(self.sharing.jobs)]:
                    job.result()
            finally:
                self._ending = True
                self._send(signal.SIGKILL if self._signals.count(signal.SIGINT) > 1 else signal.SIGTERM)

    def _work(self, job: int, attend: Attend) -> None:
        with suppress(KeyboardInterrupt):  # a run that is stopped before it has anything to save
            while self._waiting and not self._ending:
                with self._choosing:
                    if (index := next(filter(self._is_ready, self._waiting), None)) is not None:
                        self._waiting.remove(index)
                if index is None:
                    time.sleep(0.2)
                    continue
                goes_on = False
                try:
                    goes_on = attend(index, partial(self._train, job, index))
                finally:
                    self._ending |= not goes_on
                    self._ended.add(index)

    def _is_ready(self, index: int) -> bool:
        """Tell whether the steps that a run takes over have been trained, or never will be."""
        if (follows := self.branches[index].follows) is None or follows[0] in self._ended:
            return True
        return RunFolder(self.points[follows[0]].recipe.run_dir or "").checkpoints.at(follows[1]).path.exists()

    def _train(self, job: int, index: int) -> TrainResult:
        def started(workers: list[subprocess.Popen[str]]) -> None:
            self._workers[job] = workers
            if self._signals:
                self._send(signal.SIGTERM)

        point, branch = self.points[index], self.branches[index]
        recipe = self.recipe_of(point).model_dump(mode="json", by_alias=True, exclude_unset=True)
        arguments = {"recipe": recipe, "began": self.began, "peers": branch.peers, "branch_steps": branch.branch_steps}
        ranks = self.sharing.local_ranks(job, index)
        self._current.name = point.name
        try:
            return TrainResult(**launch_workers(_train_rank, arguments, ranks, started=started))
        finally:
            self._current.name = None

    def _on_signal(self, number: int) -> None:
        self._ending = True
        self._signals.append(number)
        if self._signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        self._send(signal.SIGTERM)

    def _send(self, number: int) -> None:
        for workers in list(self._workers.values()):
            for worker in workers:
                worker.send_signal(number)

    @contextmanager
    def _naming_messages(self) -> Iterator[None]:
        """Prefix messages and progress bars with their run's name, since they come mixed."""

        def name_it(record: logging.LogRecord) -> bool:
            if name := getattr(self._current, "name", None):
                record.msg = f"[{name}] {record.getMessage()}"
                record.args = ()
                if progress := getattr(record, "progress", None):
                    progress["task"] = f"[{name}] {progress['task']}"
            return True

        with ExitStack() as stack:
            for logger in map(logging.getLogger, ("ostro", "ostro.progress")):
                logger.addFilter(name_it)
                stack.callback(logger.removeFilter, name_it)
            yield


def _train_rank(world: "World", recipe: dict[str, Any], **options: Any) -> dict[str, Any]:
    return train_as_rank(world, recipe, request=LaunchOptions(trust_code=True, **options))
