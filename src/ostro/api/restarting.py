"""Launches a run again after a rank has died, hung or computed wrongly: on this machine, and under torchrun."""

import logging
import os
from collections.abc import Callable
from typing import Any

from ostro.config.recipe import Recipe
from ostro.errors import RankFailure, RunError
from ostro.runs import restarts
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.restarts import Device
from ostro.runtime import machine
from ostro.setup.ranks import min_ranks

log = logging.getLogger("ostro")
MISTAKE_FILE = "OSTRO_MISTAKE_FILE"  # made on an InputError, since torchrun exits with 1 whatever the failure
MAX_BLAMES = 2  # failures in a row of one rank, after which the run goes on without it
REFEREES = 3  # copies of the model that it takes for a majority


class LocalRestarts:
    """Ranks are known by their local rank, which chooses their GPU, and which stays as others are left out."""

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
                obstacle = restarts.obstacle_to_restart(self.run, self._restarts, len(local_ranks))
                if obstacle or not local_ranks:
                    log.warning("Not restarting: %s.", obstacle or "too few sound devices are left")
                    raise
                self._restarts.append(restarts.record_restart(self.run, len(local_ranks)))
                count = f"{len(self._restarts)} of {self.allowed}"
                log.warning("%s\nRestart %s, on %d process(es).", error, count, len(local_ranks))

    def _note_failure(self, error: RunError, local_ranks: list[int]) -> None:
        rank = error.rank if isinstance(error, RankFailure) else None
        self._blamed.append(None if rank is None else local_ranks[rank])
        if restarts.last_failure(self.run).get("cause") == "corruption":
            if any(not event["decided"] for event in restarts.open_corruptions(self.run)):
                self._wanted = max(self._asked, REFEREES * min_ranks(self.run.recipe))
        elif rank is not None and self._blamed[-MAX_BLAMES:] == [local_ranks[rank]] * MAX_BLAMES:
            self._dropped.add(local_ranks[rank])
            if self._local_ranks():
                log.warning("Rank %d has failed %d times in a row, and is left out.", rank, MAX_BLAMES)
            else:
                self._dropped.remove(local_ranks[rank])

    def _local_ranks(self) -> list[int]:
        """A spare GPU takes the place of one that is left out. A CPU run only shrinks, as far as it can."""
        recipe = self.run.recipe
        host = os.uname().nodename
        faulty = restarts.faulty_devices(self.run)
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
    """Of torchrun's ranks, those that train. As nodes come and go, a few may be too many for the layout."""
    faulty = restarts.faulty_devices(RunFolder(recipe.run_dir or ""))
    least = min_ranks(recipe)
    sound = [rank for rank, device in enumerate(devices) if not device.is_among(faulty)]
    if len(sound) < len(devices):
        names = ", ".join(f"local rank {each.local_rank} on {each.host}" for each in devices if each.is_among(faulty))
        if len(sound) < least:
            raise RunError(f"Too few devices are left, without those that have computed wrongly: {names}.")
        log.warning("Leaving out what has computed wrongly in this run: %s.", names)
    elif not int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        return sound
    return sound[: len(sound) // least * least] or sound


def note_torchruns_restart(run: RunFolder, processes: int) -> None:
    """torchrun restarts after any failure, so a restart that would be in vain ends here, before any work."""
    count = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if not count or not run.has_begun():
        return
    job = os.environ["TORCHELASTIC_RUN_ID"]
    earlier = [event for event in run.events.undamaged() if event["event"] == "restart" and event["job"] == job]
    if obstacle := restarts.obstacle_to_restart(run, earlier[-count:], processes):
        raise RunError(f"Not restarting: {obstacle}. {restarts.last_failure(run).get('error', '')}".strip())
    restarts.record_restart(run, processes, job)
