"""A rank's process, under Ostro's launcher or torchrun: how it joins the others, does its job and reports a failure."""

import ipaddress
import itertools
import json
import logging
import os
import pkgutil
import queue
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import psutil

from ostro.errors import LESS_MEMORY, InputError, OstroError, RunError, if_out_of_memory
from ostro.files import to_json
from ostro.runtime import machine

if TYPE_CHECKING:
    import torch.distributed as dist

    from ostro.runtime.world import World

INTERFACE = "GLOO_SOCKET_IFNAME"
BEGAN = "OSTRO_JOB_BEGAN"  # in seconds since 1970
Choose = Callable[[list[Any]], list[int]]  # each rank's host, local rank and GPU -> some ranks
START_TIMEOUT = 1800  # seconds for all ranks to have imported torch
FAILURE_GRACE = 5  # seconds for a rank that is connecting to fail by itself, once another has
_groups = itertools.count()  # the process groups that this process has been part of under torchrun


def main() -> None:
    """Run one rank for Ostro's launcher, which sends the job on stdin and reads messages from stdout."""
    order = json.loads(sys.stdin.readline())
    machine.schedule_for(order["size"])
    relay = _Relay(os.fdopen(os.dup(1), "w"))
    _relays.append(relay)
    threading.Thread(target=_listen_until_launcher_exits, args=[relay, Path(order["store"])], daemon=True).start()
    os.dup2(2, 1)  # whatever a library prints stays out of the pipe
    logging.captureWarnings(True)
    logging.getLogger().addHandler(relay if order["rank"] == 0 else logging.NullHandler())
    logging.getLogger("ostro").setLevel(logging.DEBUG)
    try:
        import torch.distributed as dist

        from ostro.runtime.world import NO_TIMEOUT, joined

        with joined(dist.FileStore(order["store"], order["size"]), order["rank"], order["size"], NO_TIMEOUT) as world:
            result = call(order["job"], world, order["arguments"])
            world.barrier()
    except Exception as error:
        _let_rank_0_speak_first(error, order["rank"])
        status = getattr(error, "exit_status", 1)
        explained = isinstance(error, OstroError)
        relay.send(kind="error", text=_describe(error, order["rank"]), status=status, explained=explained)
        threading.Event().wait()  # keep the sockets open, or the others would report a lost peer
    if order["rank"] == 0:
        relay.send(kind="result", value=result)
    sys.stderr.flush()


def call(job: str | Callable[..., Any], world: "World", arguments: dict[str, Any]) -> Any:
    from ostro.runtime.determinism import torch_defaults

    with if_out_of_memory(LESS_MEMORY), torch_defaults():
        return (pkgutil.resolve_name(job) if isinstance(job, str) else job)(world, **arguments)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank_counts(processes: int) -> tuple[int, int]:
    """Count the ranks in all and on this machine: torchrun's, or else so many local `processes`."""
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    return processes, processes


def run_under_torchrun(
    work: Callable[["World"], Any], ranks: int | Choose | None = None, is_watched: bool = False
) -> Any:
    """Do `work` in a new process group. Of the ranks that fail, the first tells why; the others end quietly.

    With `ranks`, only the first so many are in the group, or those that it chooses on rank 0. The others wait, and
    get the main rank's JSON result. If the work `is_watched` for hangs, its collectives have no timeout.
    """
    import torch.distributed as dist

    from ostro.runtime.world import NO_TIMEOUT, TIMEOUT, joined

    timeout = NO_TIMEOUT if is_watched else TIMEOUT
    shared, rank, size = _rendezvous()
    # The store outlives a restart and a group, and a new group must not find an old one's addresses in it.
    store = dist.PrefixStore(f"ostro/{_generation()}/{next(_groups)}", shared)
    try:
        with explaining_connection():
            choose_interface(store, rank, size)
        members = _members(store, rank, size, ranks)
        if rank not in members:
            result = _await(store, "result")
            store.set(f"received/{rank}", "")
            return result
        with ExitStack() as stack:
            with explaining_connection(), _exiting_if_another_fails(store, rank):
                world = stack.enter_context(joined(store, members.index(rank), len(members), timeout))
            result = work(world)
        if rank == members[0] and (unused := sorted(set(range(size)).difference(members))):
            store.set("result", to_json(result))
            store.wait([f"received/{other}" for other in unused])  # this process may be the store's host
        return result
    except Exception as error:
        _let_rank_0_speak_first(error, rank)
        try:
            first = store.add("failures", 1) == 1
        except RuntimeError:  # the store's host has failed, and has said why
            first = False
        if not first:
            time.sleep(1)  # torchrun ends every rank when one exits; let the first one speak
            raise SystemExit(1) from None
        kind = InputError if getattr(error, "exit_status", 1) == InputError.exit_status else RunError
        raise kind(_describe(error, rank)) from None


@cache
def _rendezvous() -> tuple["dist.Store", int, int]:
    """Return torchrun's store, this rank, and the number of ranks."""
    import torch.distributed as dist

    return next(dist.rendezvous("env://"))


@cache
def restarts_so_far() -> int:
    """Count torchrun's restarts, on the main rank. Its own count leaves out those for a failure on another node."""
    return max(_rendezvous()[0].add("ostro/starts", 1) - 1, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))


def job_began(now: float) -> float:
    """Return when the job began, by the sbatch script or by torchrun's first ranks. A restart does not change it."""
    return float(os.environ.get(BEGAN) or _rendezvous()[0].compare_set("ostro/began", "", repr(now)))


@cache
def _generation() -> str:
    """Agree on a name for this start of the ranks, which rank 0 tells the others.

    The store outlives a restart, and torchrun's count of restarts differs among nodes that joined at different times.
    """
    store, rank, size = _rendezvous()
    own = uuid.uuid4().hex
    if rank:
        store.set(f"ostro/asking/{rank}", own)
        name = store.get(f"ostro/answer/{own}").decode()
        store.set(f"ostro/{name}/told/{rank}", "")
        return name
    waiting = list(range(1, size))
    deadline = time.monotonic() + START_TIMEOUT
    while waiting := [other for other in waiting if not store.check([f"ostro/{own}/told/{other}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"Rank {waiting[0]} has not started.")
        for other in waiting:
            if store.check([f"ostro/asking/{other}"]):  # perhaps an earlier start's question, whose answer is harmless
                store.set(f"ostro/answer/{store.get(f'ostro/asking/{other}').decode()}", own)
        time.sleep(0.02)
    return own


def _members(store: "dist.Store", rank: int, size: int, ranks: int | Choose | None) -> list[int]:
    if not callable(ranks):
        return list(range(ranks or size))
    local_rank = int(os.environ["LOCAL_RANK"])
    store.set(f"place/{rank}", json.dumps([os.uname().nodename, local_rank, machine.gpu_uuid(local_rank)]))
    if rank == 0:
        store.set("members", json.dumps(ranks([json.loads(store.get(f"place/{other}")) for other in range(size)])))
    return _await(store, "members")


@contextmanager
def _exiting_if_another_fails(store: "dist.Store", rank: int) -> Iterator[None]:
    """Exit this process if another rank fails while they connect.

    gloo waits out its whole timeout for a peer that has already failed to reach it, and cannot be interrupted.
    """
    connected = threading.Event()
    own = store.clone()  # type: ignore[attr-defined]  # a connection that gloo does not hold

    def watch() -> None:
        with suppress(RuntimeError):  # the store's host has failed
            while not connected.wait(1) and not own.check(["failures"]):
                pass
        if not connected.wait(FAILURE_GRACE):
            print(f"Rank {rank} ends, since another rank has failed and has said why.", file=sys.stderr)
            os._exit(1)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        connected.set()
        thread.join()


def _await(store: "dist.Store", key: str) -> Any:
    while not store.check([key]):
        if store.check(["failures"]):
            raise RunError("Another rank has failed.")
        time.sleep(0.1)
    return json.loads(store.get(key))


def _let_rank_0_speak_first(error: Exception, rank: int) -> None:
    """Delay another rank's explained failure, which is often the same on every rank, and is then no one rank's."""
    if rank and isinstance(error, OstroError):
        time.sleep(0.5)


def _describe(error: Exception, rank: int) -> str:
    if isinstance(error, OstroError):
        return str(error) if rank == 0 else f"On rank {rank}: {error}"
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


class _Relay(logging.Handler):
    """The pipe to the launcher."""

    def __init__(self, pipe: TextIO) -> None:
        super().__init__()
        self.pipe = pipe
        self.sending = threading.Lock()
        self.replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def send(self, **message: Any) -> None:
        with self.sending:
            print(json.dumps(message), file=self.pipe, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        kept = {key: getattr(record, key, None) for key in ("name", "levelno", "levelname", "progress")}
        self.send(kind="log", record=kept | {"msg": record.getMessage()})


_relays: list[_Relay] = []  # this process's one, if it is a worker


def ask_launcher(message: dict[str, Any]) -> dict[str, Any]:
    """Send a message from the main rank to the launcher, and wait for its reply."""
    _relays[0].send(kind="question", value=message)
    return json.loads(_relays[0].replies.get())


def _listen_until_launcher_exits(relay: _Relay, store: Path) -> None:
    """Queue the launcher's replies, and exit when its pipe closes.

    It avoids Python's buffered reader, whose lock a daemon thread must not hold at exit.
    """
    pending = b""
    while received := os.read(0, 2**16):
        *lines, pending = (pending + received).split(b"\n")
        for line in lines:
            relay.replies.put(line)
    try:
        store.unlink(missing_ok=True)
        store.parent.rmdir()
    finally:
        os._exit(1)


def choose_interface(store: "dist.Store", rank: int, size: int) -> None:
    """Set gloo's interface to the one that leads to MASTER_ADDR, unless the user or the host name gives a usable one.

    Left alone, gloo listens on the address of the machine's own name. Many systems map that name to loopback, where no
    other machine can reach it. NCCL passes over loopback by itself.

    On the master's own machine MASTER_ADDR may be loopback too. There the way to the last rank is taken instead.
    """
    if int(os.environ.get("LOCAL_WORLD_SIZE", size)) == size:
        return
    address = source_address(os.environ["MASTER_ADDR"])
    if rank == size - 1:
        store.set("last address", address)
    if os.environ.get(INTERFACE) or _host_name_is_reachable():
        return
    if _is_loopback(address):
        address = source_address(store.get("last address").decode())
    if interface := interface_of(address):
        os.environ[INTERFACE] = interface


def source_address(host: str) -> str:
    """Return the address that this machine sends to `host` from. Connecting a UDP socket sends nothing."""
    error = None
    for family, kind, _, _, destination in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(destination)
                return probe.getsockname()[0]
        except OSError as failure:  # such as a name with an IPv6 address, on a network without IPv6
            error = failure
    raise OSError(f"there is no route to {host}: {error}")


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):  # IPv6 may end in %scope
            return name
    return None


def _host_name_is_reachable() -> bool:
    """Tell whether other machines can reach the address that gloo would choose.

    gloo takes the name's first address that is this machine's, and loopback if there is none.
    """
    try:
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)]
    except socket.gaierror:
        return False
    own = [address for address in addresses if _is_loopback(address) or interface_of(address)]
    return bool(own) and not _is_loopback(own[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


@contextmanager
def explaining_connection() -> Iterator[None]:
    """Turn a failure to connect into an error that says which interface to set."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        chosen = os.environ.get(INTERFACE)
        way = f"the interface {chosen}" if chosen else "the address of its host name"
        raise RunError(
            f"{socket.gethostname()} cannot connect to the other ranks over {way}. On each machine, set {INTERFACE} "
            f"to the interface that reaches the others (here there are {', '.join(psutil.net_if_addrs())}), and let "
            f"TCP through any firewall between them.\nThe cause: {str(error).strip()}"
        ) from None
