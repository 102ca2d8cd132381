"""Finds hangs: each rank's heartbeat, and the watchdog that reads them."""

import gc
import json
import math
import os
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ostro.errors import RankFailure
from ostro.files import write_text
from ostro.progress import SAVE, START, activity, clock

FOLDER = ".live"  # in the run folder
INTERVAL = 5.0  # seconds between beats, at most
MIN_LIMIT = 600.0  # seconds without progress, where the recipe leaves that to Ostro
STEPS_IN_LIMIT = 20  # or this many of the launch's slowest step, if that is longer
DEBUGGER = "a debugger"
_COMPILER = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
_COLLECTIVES = ("/torch/distributed/", "/ostro/runtime/world.py", "/ostro/parallel/")  # where an innermost frame waits
_MAX_FRAMES = 4
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
SLOW_LIMIT = 3600.0  # seconds without progress in what is slow by nature: starting, compiling and saving
MIN_SILENCE = 10.0  # seconds with no heartbeat, after which a rank is frozen and not merely slow
SIGNAL_LIMIT = 20.0  # seconds without progress after a stop signal, or three steps
SIGNAL_SAVE_LIMIT = 600.0
UNWIND_SECONDS = 5.0  # for a hung thread to raise, before its process is ended
OnHang = Callable[[RankFailure], None]


@dataclass(frozen=True)
class Beat:
    """One rank's heartbeat, as it is written to the rank's file."""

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
    in_collective: int  # 0 if it waits for no other rank, 1 if it has queued a collective, and 2 if one has begun
    stack: list[str]  # of its main thread, innermost last


def stall_limit(minutes: float | str, slowest_step: float) -> float:
    """Return the seconds that a rank may go without progress. `minutes` is the recipe's `runtime.stall_minutes`."""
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
    """Delete the heartbeats that killed ranks have left behind."""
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
            if not (is_stalled := marks == activity.marks):
                marks = activity.marks
                progressed = time.time()
            with suppress(OSError):  # a full disk is reported by the writes that matter
                write_text(
                    path, json.dumps(asdict(_beat(rank, watched, progressed, minutes, is_stalled))), durable=False
                )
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


def _depth_in_collectives() -> int:
    """Ask the flight recorder. NCCL's calls return at once, so a stack does not show who waits for whom."""
    if not (private := sys.modules.get("ostro.torch_private")) or not hasattr(private, "pending_collectives"):
        return 0
    states = private.pending_collectives()
    return 2 if "started" in states else min(1, len(states))


def _beat(rank: int, watched: int, progressed: float, minutes: float | str, is_stalled: bool) -> Beat:
    places = _stacks()
    own = places.get(watched, [])
    waiting_for = activity.waiting_for
    if any(file.endswith(_COMPILER) for stack in places.values() for file, _, _ in stack):
        waiting_for = "the compiler"
    elif any(file == "<frozen importlib._bootstrap>" for file, _, _ in own):
        waiting_for = "an import"
    elif any(file.endswith("/bdb.py") for file, _, _ in own):
        waiting_for = DEBUGGER
    is_blocked = bool(own) and any(part in own[0][0] for part in _COLLECTIVES)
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
        in_collective=(_depth_in_collectives() if is_stalled else 0) or int(is_blocked),
        stack=[f"{file}, line {line}, in {name}" for file, line, name in reversed(own[:_MAX_FRAMES])],
    )


class Watchdog:
    """Ends a launch in which no rank makes progress, and says which rank holds the others up.

    It reads the ranks' heartbeats, and compares counts and not clocks, which differ among machines.
    """

    def __init__(self, run_dir: Path, minutes: float | str, leniency: float = 1) -> None:
        self.run_dir = run_dir
        self.minutes = minutes
        self.leniency = leniency
        self.signalled = False
        self._quiet = 0.0  # seconds since any rank made progress
        self._beats: dict[int, Beat] = {}
        self._silent: dict[int, float] = {}  # seconds since each rank's file changed

    @contextmanager
    def watching(self, on_hang: OnHang) -> Iterator[None]:
        """Watch for a hang within the block. `on_hang` is called once, from another thread."""
        with ExitStack() as stack:
            # Python's own handlers wait for the main thread, which may never return. A wake-up byte does not.
            listener, bell = map(stack.enter_context, socket.socketpair())
            bell.setblocking(False)
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False))
            thread = threading.Thread(target=self._watch, args=[listener, on_hang], daemon=True)
            thread.start()
            stack.callback(thread.join, 1)
            stack.callback(bell.send, b"\0")
            yield

    def _watch(self, listener: socket.socket, on_hang: OnHang) -> None:
        interval = interval_for(self.minutes)
        looked = time.monotonic()
        listener.settimeout(interval)
        while True:
            with suppress(TimeoutError):
                numbers = listener.recv(256)
                self.signalled |= any(number in STOP_SIGNALS for number in numbers)
                if not numbers or 0 in numbers:
                    return
            now = time.monotonic()
            self._look(min(now - looked, 2 * interval))  # a job that was suspended has not hung
            looked = now
            if self._quiet > self._limit() * self.leniency:
                on_hang(self._diagnosis(interval))
                return

    def _look(self, elapsed: float) -> None:
        self._quiet += elapsed
        beats = {beat.rank: beat for beat in read_beats(self.run_dir)}
        for rank, beat in beats.items():
            last = self._beats.get(rank)
            self._silent[rank] = self._silent[rank] + elapsed if last and last.time == beat.time else 0
            if not last or last.marks != beat.marks:
                self._quiet = 0
        self._beats = beats

    def _limit(self) -> float:
        beats = self._beats.values()
        slow = {beat.waiting_for for beat in beats if beat.waiting_for} if beats else {START}
        limit = max((beat.limit for beat in beats), default=stall_limit(self.minutes, 0)) or math.inf
        if DEBUGGER in slow:
            limit = math.inf
        elif slow and max((self._silent[beat.rank] for beat in beats), default=0) < max(limit, MIN_SILENCE):
            limit = max(limit, SLOW_LIMIT)
        if not self.signalled:
            return limit
        steps = 3 * max((beat.slowest_step for beat in beats), default=0)
        return min(limit, max(SIGNAL_SAVE_LIMIT if SAVE in slow else SIGNAL_LIMIT, steps))

    def _diagnosis(self, interval: float) -> RankFailure:
        lead = f"No rank has made progress for {clock(self._quiet)}"
        if self.signalled:
            advice = "The launch was asked to stop, and has ended without saving."
        else:
            advice = "If that is only slow, raise runtime.stall_minutes."
        beats = list(self._beats.values())
        if not beats:
            return RankFailure(f"{lead}, while the ranks were starting or ending. {advice}", cause="hang")
        frozen = [beat for beat in beats if self._silent[beat.rank] > 4 * interval]
        least = min(beat.in_collective for beat in beats)
        busy = [beat for beat in beats if beat.in_collective == least]
        stuck = frozen or [beat for beat in busy if beat.passes == min(each.passes for each in busy)]
        first = stuck[0]
        is_named = len(stuck) < len(beats) or len(beats) == 1
        who = f"Rank {first.rank} on {first.host}" + (f" (like {len(stuck) - 1} more)" if stuck[1:] else "")
        state = "has stopped answering. It was last at" if frozen else "is stuck at"
        where = "".join(f"  {line}\n" for line in first.stack)
        return RankFailure(f"{lead}. {who} {state}:\n{where}{advice}", first.rank if is_named else None, "hang")


@contextmanager
def ending_this_process(last_words: OnHang) -> Iterator[OnHang]:
    """Yield a handler for a hang with no launcher: it raises in the main thread, and exits if that does not answer."""
    failures: list[RankFailure] = []
    unwound = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()

    def raise_failure(*_: object) -> None:
        if failures:
            raise failures.pop()

    def on_hang(failure: RankFailure) -> None:
        if is_main_thread:
            failures.append(failure)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if not unwound.wait(UNWIND_SECONDS):
            with suppress(Exception):
                last_words(failure)
            os._exit(failure.exit_status)

    with ExitStack() as stack:
        stack.callback(unwound.set)
        if is_main_thread:
            stack.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, raise_failure))
        yield on_hang
