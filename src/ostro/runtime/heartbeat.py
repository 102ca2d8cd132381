"""Each rank's heartbeat: a small file that says how far it has come, and where it is now."""

import gc
import json
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ostro.files import write_text
from ostro.progress import activity

FOLDER = ".live"  # in the run folder
INTERVAL = 5.0  # seconds between beats, at most
MIN_LIMIT = 600.0  # seconds without progress, where the recipe leaves that to Ostro
STEPS_IN_LIMIT = 20  # or this many of the launch's slowest step, if that is longer
DEBUGGER = "a debugger"
_COMPILER = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
_COLLECTIVES = ("/torch/distributed/", "/ostro/runtime/world.py", "/ostro/parallel/")  # where an innermost frame waits
_MAX_FRAMES = 4


@dataclass(frozen=True)
class Beat:
    rank: int
    host: str
    pid: int
    time: float
    progressed: float  # when it last did, by its own clock
    marks: int  # grows with any progress
    passes: int  # through the model, which all ranks make together
    slowest_step: float  # seconds
    limit: float  # seconds that it may go without progress
    waiting_for: str | None  # something that is slow by nature, such as "a save"
    in_collective: bool
    stack: list[str]  # of its main thread, innermost last


def stall_limit(minutes: float | str, slowest_step: float) -> float:
    """In seconds. `minutes` is the recipe's `runtime.stall_minutes`."""
    if isinstance(minutes, str):
        return max(MIN_LIMIT, STEPS_IN_LIMIT * slowest_step)
    return 60 * minutes


def interval_for(minutes: float | str) -> float:
    return min(INTERVAL, stall_limit(minutes, 0) / 8 or INTERVAL)


def read_beats(run_dir: Path) -> list[Beat]:
    beats = []
    for path in sorted((run_dir / FOLDER).glob("rank-*.json")):
        with suppress(OSError, ValueError, TypeError):
            beats.append(Beat(**json.loads(path.read_bytes())))
    return beats


def clear_beats(run_dir: Path) -> None:
    """Those of ranks that were killed."""
    shutil.rmtree(run_dir / FOLDER, ignore_errors=True)


@contextmanager
def beating(run_dir: Path, rank: int, minutes: float | str) -> Iterator[None]:
    """Keep this rank's file up to date, from a thread that watches the one that calls."""
    path = run_dir / FOLDER / f"rank-{rank:05}.json"
    watched = threading.get_ident()
    ended = threading.Event()
    activity.begin_launch()

    def work() -> None:
        marks = -1
        progressed = 0.0
        while True:
            if marks != activity.marks:
                marks = activity.marks
                progressed = time.time()
            with suppress(OSError):  # a full disk is reported by the writes that matter
                write_text(path, json.dumps(asdict(_beat(rank, watched, progressed, minutes))), durable=False)
            if ended.wait(interval_for(minutes)):
                return

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(INTERVAL)
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # the last rank's


def _stacks() -> dict[int, list[tuple[str, int, str]]]:
    """Return each thread's frames. On Python 3.11 a collection in between may let a thread free the frame at hand."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return {
            thread: [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in traceback.walk_stack(top)]
            for thread, top in sys._current_frames().items()
        }
    finally:
        if was_enabled:
            gc.enable()


def _beat(rank: int, watched: int, progressed: float, minutes: float | str) -> Beat:
    places = _stacks()
    own = places.get(watched, [])
    waiting_for = activity.waiting_for
    if any(file.endswith(_COMPILER) for stack in places.values() for file, _, _ in stack):
        waiting_for = "the compiler"
    elif any(file == "<frozen importlib._bootstrap>" for file, _, _ in own):
        waiting_for = "an import"
    elif any(file.endswith("/bdb.py") for file, _, _ in own):
        waiting_for = DEBUGGER
    return Beat(
        rank=rank,
        host=os.uname().nodename,
        pid=os.getpid(),
        time=time.time(),
        progressed=progressed,
        marks=activity.marks,
        passes=activity.passes,
        slowest_step=activity.slowest_step,
        limit=stall_limit(minutes, activity.slowest_step),
        waiting_for=waiting_for,
        in_collective=bool(own) and any(part in own[0][0] for part in _COLLECTIVES),
        stack=[f"{file}, line {line}, in {name}" for file, line, name in reversed(own[:_MAX_FRAMES])],
    )
