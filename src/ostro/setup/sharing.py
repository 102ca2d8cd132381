"""How a machine's GPUs or cores are shared out among a sweep's runs, and what those must have in common."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

from ostro.config.presets import PRESETS
from ostro.config.recipe import Recipe, settled
from ostro.config.timeline import Ledger
from ostro.errors import InputError
from ostro.parallel.memory import choose_layout, memory_per_rank
from ostro.plugins.loading import loaded
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.setup.kernels import with_plan
from ostro.setup.ranks import micro_batches, min_ranks
from ostro.setup.resolving import find_tokenizer, resolve_model, resolve_rest
from ostro.setup.tuning import local_hardware

log = logging.getLogger("ostro")
MAX_MEMORY_SHARE = 0.7  # of a device's: the need is only an estimate, and nobody asked for a close fit


@dataclass(frozen=True)
class Sharing:
    jobs: int  # runs at a time
    processes: list[int]  # of each run

    def local_ranks(self, job: int, run: int) -> range:
        """Those of one run in one job's slot. They choose its GPUs."""
        first = job * max(self.processes)
        return range(first, first + self.processes[run])


def share_out(recipes: list[Recipe], nproc: int | None, jobs: int | None) -> Sharing | None:
    """None for one run at a time. No recipe is changed, so the threads, and with them the bits, stay what they are."""
    if jobs is not None and jobs < 1:
        raise InputError(f"The number of jobs must be at least 1, not {jobs}.")
    if len(recipes) == 1 or jobs == 1 or (nproc and not jobs):
        return None
    vocabularies: dict[str, int] = {}
    runs = [_as_resolved(recipe, vocabularies) for recipe in recipes]
    on_gpu = any(run.runtime.device == "cuda" for run in runs)
    threads = max(settled(run.runtime.threads) for run in runs)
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


def _processes(run: Recipe, room: int) -> int:
    useful = min(room, micro_batches(run) * run.parallel.ranks_per_model)
    return max(1, useful // min_ranks(run)) * min_ranks(run)


def _fits(run: Recipe, processes: int, jobs: int) -> bool:
    there = machine.memory(run.runtime.device)
    layout = choose_layout(run, processes, processes, there if run.runtime.device == "cuda" else there // processes)
    needed = memory_per_rank(run.model_copy(update={"parallel": layout}), processes, layout.shard)
    if run.runtime.device != "cuda":
        return jobs * processes * needed.total <= MAX_MEMORY_SHARE * there
    fits_the_host = jobs * processes * needed.offloaded <= MAX_MEMORY_SHARE * machine.memory("cpu")
    return fits_the_host and needed.total <= MAX_MEMORY_SHARE * there


def _as_resolved(recipe: Recipe, vocabularies: dict[str, int]) -> Recipe:
    """As far as its threads and its memory go."""
    with suppress(InputError):  # which its own launch will tell
        if (run := RunFolder(recipe.run_dir or "")).has_begun():
            return run.recipe
    is_known = recipe.model.vocab_size or recipe.model.start_from
    key = repr(recipe.tokenizer)
    if not is_known and key not in vocabularies:
        vocabularies[key] = _vocabulary(recipe)
    with loaded(recipe.plugins):
        recipe = resolve_model(recipe, None if is_known else vocabularies[key])
    recipe = recipe.with_values({"optim.warmup_from": 0})  # which would need a fork's parent
    hardware = local_hardware(recipe)
    return with_plan(resolve_rest(recipe, hardware, Ledger()), hardware)


def _vocabulary(recipe: Recipe) -> int:
    if recipe.tokenizer.train:
        return recipe.tokenizer.train.vocab_size
    return find_tokenizer(recipe).size if recipe.tokenizer.path else PRESETS["gpt2-small"]["vocab_size"]
