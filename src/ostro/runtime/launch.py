"""Runs a job on several local processes, and relays their log, their result and their first failure.

Workers meet through a file and talk over loopback. Each watches a pipe from the launcher and exits when
it closes, so that none outlives a launcher that was killed.
"""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from ostro.errors import LESS_MEMORY, InputError, Interrupted, RankFailure, RunError
from ostro.runtime.machine import LOOPBACK_ONLY, allow_open_files
from ostro.runtime.watchdog import STOP_SIGNALS, Watchdog
from ostro.runtime.worker import call, run_under_torchrun, under_torchrun

T = TypeVar("T")
_interrupted = threading.Event()

Message = dict[str, Any]
Exchange = Callable[[Message], Message]  # between the launcher and the main rank: sends one, and awaits the other's
Answer = Callable[[Message, Exchange], Message]  # the launcher's, to a question of the main rank
Inbox = queue.SimpleQueue[tuple[int, Message]]  # the launcher's: each message with the rank that it is from
Job = str | Callable[..., Any]  # a module's function, or `module:function`


def launch(job: Job, arguments: dict[str, Any], processes: int) -> Any:
    """Call a job with a `World` and JSON arguments on each rank, and return the main rank's result."""
    if processes == 1:
        from ostro.runtime.world import World

        return call(job, World(), arguments)
    return launch_workers(job, arguments, range(processes))


def launch_or_join(job: Job, arguments: dict[str, Any], processes: int) -> Any:
    """Launch a job, or join it if torchrun has started the ranks and this is one of them."""
    if under_torchrun():
        return run_under_torchrun(lambda world: call(job, world, arguments))
    return launch(job, arguments, processes)


def launch_workers(
    job: Job,
    arguments: dict[str, Any],
    local_ranks: Sequence[int],
    answer: Answer | None = None,
    watchdog: Watchdog | None = None,
    started: Callable[[list[subprocess.Popen[str]]], None] | None = None,
) -> Any:
    """Run a job as `launch` does, but in new processes even if there is one. A local rank chooses its process's GPU.

    `answer` serves the main rank's calls of `ask_launcher`. `started` is shown the processes, for a caller whose thread
    gets no signals to pass on.
    """
    processes = len(local_ranks)
    allow_open_files()
    messages = Inbox()
    with tempfile.TemporaryDirectory(prefix="ostro-") as folder, ExitStack() as stack:
        name = job if isinstance(job, str) else f"{job.__module__}:{job.__name__}"
        order = {"job": name, "arguments": arguments, "size": processes, "store": str(Path(folder) / "store")}
        workers = [stack.enter_context(_worker(order, *pair, messages)) for pair in enumerate(local_ranks)]
        if started:
            started(workers)
        if watchdog:
            stack.enter_context(watchdog.watching(lambda hang: messages.put((0, {"kind": "hang", "error": hang}))))
        signals: list[int] = []

        def pass_on(number: int) -> None:
            signals.append(number)
            if signals.count(signal.SIGINT) > 1:
                raise KeyboardInterrupt
            for worker in workers:
                worker.send_signal(signal.SIGTERM)

        with on_stop_signals(pass_on):
            try:
                return _supervise(workers, messages, answer)
            except RunError as error:
                error.after_signal = bool(signals)
                raise


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` on Ctrl-C, SIGTERM, SIGUSR1 and SIGHUP. Only the main thread can; in others this does nothing."""

    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGINT:
            _interrupted.set()
        handler(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # under nohup the run is meant to outlive its terminal
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
        yield


def interruptible(work: Callable[[], T]) -> T:
    """Return the result of `work`, or raise `Interrupted` if it stopped cleanly on a Ctrl-C."""
    _interrupted.clear()
    result = work()
    if _interrupted.is_set():
        raise Interrupted(result)
    return result


def start_worker(environment: dict[str, str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", "from ostro.runtime.worker import main; main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,  # Ctrl-C reaches the launcher alone
    )


@contextmanager
def _worker(order: Message, rank: int, local_rank: int, messages: Inbox) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | LOOPBACK_ONLY | {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(order["size"])}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # workers import what the launcher would
    process = start_worker(environment)

    def listen() -> None:
        for line in process.stdout or ():
            if line.endswith("\n"):
                messages.put((rank, json.loads(line)))
        messages.put((rank, {"kind": "exit", "status": process.wait()}))

    with process:
        listener = threading.Thread(target=listen, daemon=True)
        try:
            listener.start()
            _send(process, order | {"rank": rank})
            yield process
        finally:
            process.kill()
            listener.join(5)
            if process.stdin:
                with suppress(BrokenPipeError):
                    process.stdin.close()


def _send(worker: subprocess.Popen[str], message: Message) -> None:
    with suppress(BrokenPipeError):  # it has died, which its exit will tell
        print(json.dumps(message), file=worker.stdin, flush=True)


def _supervise(workers: list[subprocess.Popen[str]], messages: Inbox, answer: Answer | None) -> Any:
    """Relay the ranks' log and answer the main rank's questions until every rank has ended, and return the result."""
    running, result = len(workers), None

    def exchange(reply: Message | None) -> Message:
        nonlocal running, result
        if reply is not None:
            _send(workers[0], reply)
        while running:
            rank, message = messages.get()
            if message["kind"] == "question":
                return message["value"]
            if message["kind"] == "log":
                logger = logging.getLogger(message["record"]["name"])
                if logger.isEnabledFor(message["record"]["levelno"]):
                    logger.handle(logging.makeLogRecord(message["record"]))
            elif message["kind"] == "result":
                result = message["value"]
            elif message["kind"] == "exit" and message["status"] == 0:
                running -= 1
            else:
                raise _failure(workers, rank, message)
        return {}

    question = exchange(None)
    while running:
        assert answer is not None
        question = exchange(answer(question, exchange))
    return result


def _failure(workers: list[subprocess.Popen[str]], rank: int, message: Message) -> BaseException:
    """Return the error to raise for a message that ends the launch.

    A rank that died without a word is the cause of whatever the others then complain of.
    """
    if message["kind"] == "hang":
        return message["error"]
    if message["kind"] == "error" and message["status"] == InputError.exit_status:
        return InputError(message["text"])
    if message["kind"] == "error" and message["explained"]:  # what all ranks meet, rank 0 tells first
        return RankFailure(message["text"], rank) if rank else RunError(message["text"])
    for index, worker in enumerate(workers):
        try:
            status = worker.wait(0.2 / len(workers))
        except subprocess.TimeoutExpired:
            continue
        if status == -signal.SIGTERM:  # asked to stop before it had anything to save
            return KeyboardInterrupt()
        if status < 0:
            hint = f" The system does that when memory runs out. {LESS_MEMORY}" if status == -signal.SIGKILL else ""
            return RankFailure(f"Rank {index} was ended by {signal.Signals(-status).name}.{hint}", index)
        if status > 0:
            return RankFailure(f"Rank {index} exited with status {status}.", index)
    return RankFailure(message.get("text") or f"Rank {rank} exited with status {message['status']}.", rank)
