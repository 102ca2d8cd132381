"""Writes checkpoints in the background: each rank its own rows, then the main rank the manifest."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file
from torch import Tensor

from ostro.errors import RunError
from ostro.files import file_digest, share_like_folder, sync
from ostro.progress import SAVE, activity
from ostro.runs import retention
from ostro.runs.checkpoint import Checkpoint, write_manifest
from ostro.runs.folder import RunFolder
from ostro.runtime.world import World

# Bytes. Where the host's own cores train, a copy would raise the peak memory by half and save little time.
MAX_HOST_COPY = 2**26


class Rows(NamedTuple):
    values: Tensor
    first: int = 0  # their place in the whole
    must_be_finite: bool = True


Slots = dict[str, dict[str, Rows]]  # the weights, or a part of the optimizer's state -> name -> this rank's rows


class Saver:
    """Writes one checkpoint at a time. A failed save is raised by the next call, and costs no older checkpoint."""

    def __init__(self, run: RunFolder, world: World, on_saved: Callable[[int], None]) -> None:
        self.run = run
        self.world = world.for_another_thread()
        self.on_saved = on_saved
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def save(self, step: int, tensors: Slots, header: dict[str, Any]) -> None:
        """Copy this rank's tensors, and return while they are written. Large ones on the host are written at once."""
        self.wait()
        self.run.check_writer()
        values = [each.values for named in tensors.values() for each in named.values()]
        in_place = all(each.is_cpu for each in values) and sum(each.nbytes for each in values) > MAX_HOST_COPY
        snapshot = {
            slot: {name: each._replace(values=each.values.to("cpu", copy=not in_place)) for name, each in named.items()}
            for slot, named in tensors.items()
            if named
        }
        header = header | {"weights_only": False}

        def work() -> None:
            try:
                self._write(self.run.checkpoints.at(step), snapshot, header)
            except Exception as error:
                self._failure = error

        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()
        if in_place:
            self.wait()

    def check(self) -> None:
        failure = self._failure
        self._failure = None
        if failure is not None:
            raise failure

    def wait(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            with activity.waiting(SAVE):
                self._thread.join(timeout)
        self.check()

    def _write(self, target: Checkpoint, snapshot: Slots, header: dict[str, Any]) -> None:
        staging = target.path.with_name(f".{target.path.name}.tmp")
        files = {}
        problem = None
        for slot, tensors in snapshot.items():
            path = staging / f"{slot}-{self.world.rank:05}.safetensors"
            if problem := _write_file(path, tensors):
                break
            files[path.name] = {
                "slot": slot,
                "sha256": file_digest(path),
                "rows": {name: [each.first, each.first + len(each.values)] for name, each in tensors.items()},
            }
        reports = self.world.gather_on_main([files, problem])
        self.run.check_writer()
        problem = next((problem for _, problem in reports if problem), None)
        if self.world.is_main and not problem:
            everyone = {name: entry for files, _ in reports for name, entry in files.items()}
            problem = _publish(staging, target, header | {"files": everyone})
        if self.world.is_main:
            shutil.rmtree(staging, ignore_errors=True)
        if problem := self.world.broadcast_json(problem):
            raise RunError(f"Step {target.step} was not saved: {problem}. The earlier checkpoints are untouched.")
        if self.world.is_main:
            self.on_saved(target.step)


def _write_file(path: Path, named: dict[str, Rows]) -> str | None:
    tensors = {name: each.values.contiguous().numpy() for name, each in named.items()}
    checked = [name for name, each in named.items() if each.must_be_finite]
    if bad := next((name for name in checked if not np.isfinite(tensors[name]).all()), None):
        return f"{bad} is not finite in {path.name}, so the run has diverged. Lower optim.lr"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path)
        share_like_folder(path)
        sync(path)
    except (OSError, SafetensorError) as error:
        return f"cannot write {path} ({error}). Make room, and run the same command to resume"
    return None


def _publish(staging: Path, target: Checkpoint, manifest: dict[str, Any]) -> str | None:
    try:
        write_manifest(staging, manifest)
        sync(staging)
        retention.replace(target, staging)
        sync(target.path.parent)
    except OSError as error:
        return f"cannot write {staging} ({error}). Make room, and run the same command to resume"
    return None
