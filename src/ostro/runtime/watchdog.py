"""Ends a launch in which no rank makes progress, and says which rank holds the others up."""

import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ostro.errors import RankFailure
from ostro.progress import SAVE, START, clock
from ostro.runtime import heartbeat
from ostro.runtime.heartbeat import Beat

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
SLOW_LIMIT = 3600.0  # seconds without progress in what is slow by nature: starting, compiling and saving
MIN_SILENCE = 10.0  # seconds with no heartbeat, after which a rank is frozen and not merely slow
SIGNAL_LIMIT = 20.0  # seconds without progress after a stop signal, or three steps
SIGNAL_SAVE_LIMIT = 600.0
UNWIND_SECONDS = 5.0  # for a hung thread to raise, before its process is ended
OnHang = Callable[[RankFailure], None]


class Watchdog:
    """Reads the ranks' heartbeats. It compares counts and not clocks, which differ among machines."""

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
        """`on_hang` is called once, from another thread."""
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
        interval = heartbeat.interval_for(self.minutes)
        looked = time.monotonic()
        while True:
            if select.select([listener], [], [], interval)[0]:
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
        beats = {beat.rank: beat for beat in heartbeat.read_beats(self.run_dir)}
        for rank, beat in beats.items():
            last = self._beats.get(rank)
            self._silent[rank] = self._silent[rank] + elapsed if last and last.time == beat.time else 0
            if not last or last.marks != beat.marks:
                self._quiet = 0
        self._beats = beats

    def _limit(self) -> float:
        beats = self._beats.values()
        slow = {beat.waiting_for for beat in beats if beat.waiting_for} if beats else {START}
        limit = max((beat.limit for beat in beats), default=heartbeat.stall_limit(self.minutes, 0)) or math.inf
        if heartbeat.DEBUGGER in slow:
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
        busy = [beat for beat in beats if not beat.in_collective] or beats
        stuck = frozen or [beat for beat in busy if beat.passes == min(each.passes for each in busy)]
        first = stuck[0]
        is_named = len(stuck) < len(beats) or len(beats) == 1
        who = f"Rank {first.rank} on {first.host}" + (f" (like {len(stuck) - 1} more)" if stuck[1:] else "")
        state = "has stopped answering. It was last at" if frozen else "is stuck at"
        where = "".join(f"  {line}\n" for line in first.stack)
        return RankFailure(f"{lead}. {who} {state}:\n{where}{advice}", first.rank if is_named else None, "hang")


@contextmanager
def ending_this_process(last_words: OnHang) -> Iterator[OnHang]:
    """For a hang with no launcher to end it: raises in the main thread, and if that does not answer, exits."""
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
