"""Real process groups that start in a moment, forked from a server that has imported torch once."""

import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist

from ostro import api
from ostro.runs.folder import RunFolder
from ostro.runtime.machine import LOOPBACK_ONLY
from ostro.runtime.world import World, joined
from ostro.tools.train import LaunchOptions, train_as_rank
from ostro.train.trainer import Trainer as Trainer
from ostro.train.trainer import open_trainer as open_trainer
from tests.support import wait_until
from validation.forked import PRELOAD

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([*PRELOAD, "ostro.parallel.pipeline", "ostro.tools.audit.auditor"])


def _be_a_rank(store, rank, size, environment, outcomes, function, arguments):
    os.environ.update(environment | LOOPBACK_ONLY | {"LOCAL_RANK": str(rank)})
    try:
        with joined(dist.FileStore(store, size), rank, size) as world:
            result = function(world, *arguments)
            world.barrier()
        outcomes.put((rank, result, None))
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcomes.put((rank, None, error))


def on_ranks(size, function, *arguments):
    """Every rank's result of `function(world, *arguments)`. The first failure is raised."""
    if size == 1:
        return [function(World(), *arguments)]
    outcomes, results = _CONTEXT.Queue(), {}
    with tempfile.TemporaryDirectory() as folder:
        shared = size, dict(os.environ), outcomes, function, arguments
        processes = [
            _CONTEXT.Process(target=_be_a_rank, args=(f"{folder}/store", rank, *shared)) for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            while len(results) < size:
                wait_until(lambda: not outcomes.empty() or any(process.exitcode for process in processes), 600)
                assert not outcomes.empty(), f"ranks ended with {[process.exitcode for process in processes]}"
                rank, results[rank], error = outcomes.get()
                if error:
                    raise error
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(size)]


def _be_a_process(environment, outcomes, function, arguments):
    os.environ.update(environment)
    try:
        outcomes.put((function(*arguments), None))
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcomes.put((None, error))


def in_own_process(function, *arguments):
    """One that has imported torch and has never run it, so that it may fork."""
    outcomes = _CONTEXT.Queue()
    process = _CONTEXT.Process(target=_be_a_process, args=(dict(os.environ), outcomes, function, arguments))
    process.start()
    try:
        wait_until(lambda: not outcomes.empty() or process.exitcode)
        assert not outcomes.empty(), f"the process ended with {process.exitcode}"
        result, error = outcomes.get()
    finally:
        process.kill()
        process.join()
    if error:
        raise error
    return result


def train_on(ranks, recipe, folder, overrides=None, stop_at=None):
    overrides = (overrides or {}) | {"run_dir": str(folder)}
    if ranks == 1:
        api.train(recipe, overrides, nproc=1, stop_at=stop_at)
    else:
        on_ranks(ranks, train_as_rank, recipe, overrides, LaunchOptions(stop_at=stop_at))
    return RunFolder(Path(folder))
