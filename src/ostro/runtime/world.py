"""This process's place among the ranks, its device, and the few collectives that are not a layout's."""

import json
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ostro import __version__
from ostro.data.batches import Batch
from ostro.files import to_json
from ostro.ops.arithmetic import arithmetic
from ostro.runtime import machine

# A rank that dies closes its sockets, which ends a wait at once. A machine that vanishes does not.
TIMEOUT = timedelta(hours=1)
NO_TIMEOUT = timedelta(days=30)  # where a launcher or a watchdog ends a hang, and at barriers
MAIN_SILENCE = timedelta(minutes=10)
_BACKENDS = ("gloo", "cpu:gloo,cuda:gloo", "cpu:gloo,cuda:nccl")  # each needs more of a machine than the one before
_SETTINGS = {
    "TORCH_GLOO_LAZY_INIT": "1",  # connect to a peer when first needed: a ring needs two, and not all
    "TORCH_NCCL_ENABLE_TIMING": "1",  # so that the flight recorder knows which collectives have begun on the GPU
}
# torch 2.13 has renamed it.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class World:
    """This process's rank and process groups. One rank has no group, and its collectives are the identity."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: dist.ProcessGroup | None = None  # gloo, for small values
    barrier_group: dist.ProcessGroup | None = None  # gloo, with a long timeout
    group: dist.ProcessGroup | None = None  # for tensors on the device; None is all ranks
    timeout: timedelta = TIMEOUT  # of collectives, but for barriers

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device(self, kind: str) -> torch.device:
        if kind != "cuda":
            return torch.device("cpu")
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    def reduce(self, values: Tensor, how: Literal["sum", "max"] = "sum") -> Tensor:
        """All-reduce a copy, on the host. Sums are exact for integers, and where one rank fills each slot."""
        return self.combine(values.to("cpu", copy=True), how)

    def combine(self, values: Tensor, how: Literal["sum", "max"] = "sum") -> Tensor:
        """All-reduce in place, so that the host does not wait for a GPU."""
        if self.size > 1:
            operation = dist.ReduceOp.SUM if how == "sum" else dist.ReduceOp.MAX
            dist.all_reduce(values, operation, self.host if values.is_cpu else self.group)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """Tell for each flag whether it is set on any rank."""
        return [bool(flag) for flag in self.reduce(torch.tensor(flags, dtype=torch.int32), "max")]

    def gather(self, value: Any) -> list[Any]:
        """All-gather every rank's JSON value. (torch's object collectives would unpickle.)"""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        mine = self._encoded(value)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, self.host)
        return list(map(_decoded, everyone))

    def gather_on_main(self, value: Any) -> list[Any]:
        """Gather every rank's JSON value on the main rank. The others get an empty list."""
        if self.size == 1:
            return self.gather(value)
        mine = self._encoded(value)
        everyone = [torch.empty_like(mine) for _ in range(self.size if self.is_main else 0)]
        dist.gather(mine, everyone or None, group=self.host, group_dst=0)
        return list(map(_decoded, everyone))

    def broadcast(self, value: Any) -> Any:
        """Broadcast the main rank's JSON value, keeping any number that is not finite."""
        text = self._encoded(value if self.is_main else None)
        if self.size > 1:
            dist.broadcast(text, group=self.host, group_src=0)
        return _decoded(text)

    def broadcast_json(self, value: Any = None) -> Any:
        """Broadcast the main rank's value, as it would be read from a JSON file."""
        return self.broadcast(json.loads(to_json(value)) if self.is_main else None)

    def _encoded(self, value: Any) -> Tensor:
        """Encode a value as JSON bytes, padded to one length on every rank."""
        text = json.dumps(value).encode()
        longest = int(self.reduce(torch.tensor(len(text)), "max"))
        return torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)

    def barrier(self) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1), group=self.barrier_group)

    def accumulation_steps(self, count: int) -> list[tuple[int, bool]]:
        """List this rank's (item, whether it is real) in each pass over `count` items, as in gradient accumulation.

        Item m goes to rank m mod W. A rank with nothing left repeats the last item as a dummy, because a sharded model
        needs every rank in every pass.
        """
        items = range(self.rank, count + self.rank, self.size)
        return [(min(item, count - 1), item < count) for item in items]

    def within(self, group: dist.ProcessGroup) -> "World":
        """Return a group of the ranks, this one among them, as a world of their own."""
        return replace(self, rank=group.rank(), size=group.size(), host=group, barrier_group=group, group=group)

    def for_another_thread(self) -> "World":
        """Return the same ranks with a group of their own, so that two threads' collectives cannot cross."""
        return replace(self, host=_host_group(self.size, self.timeout))

    def ready(self, group: Any, device: str) -> Any:
        """Give a new group the world's timeout, and have NCCL take its buffers now, before the model takes the rest."""
        if self.host:
            group.set_timeout(self.timeout)
            if device == "cuda" and "nccl" in dist.get_backend_config(group):
                dist.all_reduce(torch.zeros(1, device=self.device(device)), group=group)
        return group

    @contextmanager
    def watching_main(self) -> Iterator[None]:
        """Within the block the main rank may take any time, and the others exit if its machine stops answering."""
        world, done = replace(self, host=_host_group(self.size, MAIN_SILENCE)), threading.Event()

        def listen() -> None:
            try:
                while not world.any(self.is_main and done.wait(5))[0]:
                    pass
            except RuntimeError as error:
                if not done.wait(5):  # or else this rank is failing, and says why
                    print(f"Rank {self.rank} ends, since another has stopped answering: {error}", file=sys.stderr)
                    os._exit(1)

        thread = threading.Thread(target=listen, daemon=True)
        thread.start()
        yield
        done.set()
        thread.join()


def _decoded(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())


def _host_group(size: int, timeout: timedelta) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout) if size > 1 else None


def _agreed_backend(store: dist.Store, size: int, local_size: int) -> str:
    """Return the best back end that every machine has. NCCL refuses two ranks on one card."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    store.set(_BACKENDS[2 if gpus >= local_size and dist.is_nccl_available() else min(gpus, 1)], "")
    if store.add("arrived", 1) == size:
        store.set("backend", next(each for each in _BACKENDS if store.check([each])))
    store.wait(["backend"], TIMEOUT)
    return store.get("backend").decode()


@contextmanager
def joined(store: dist.Store, rank: int, size: int, timeout: timedelta = TIMEOUT) -> Iterator[World]:
    """Join a group of `size` ranks within the block. NCCL connects on first use, so a CPU run never starts it."""
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    machine.allow_open_files()
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    backend = _agreed_backend(store, size, local_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    groups = _host_group(size, timeout), _host_group(size, NO_TIMEOUT)
    world = World(rank, size, local_rank, local_size, *groups, timeout=timeout)
    if size > 1:  # which shows a network that does not connect the ranks
        dist.all_reduce(torch.zeros(1), group=world.barrier_group, async_op=True).wait(TIMEOUT)
    # No `finally`: after a failure the peers may be gone, and a farewell would hang.
    yield world
    dist.destroy_process_group()


@contextmanager
def process_group_for(world: World, needed: bool) -> Iterator[None]:
    """Make a process group of one rank if it is `needed`: offloading goes through FSDP, which always wants one."""
    if not needed or world.size > 1 or dist.is_initialized():
        yield
        return
    for name, interface in machine.LOOPBACK_ONLY.items():
        os.environ.setdefault(name, interface)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def moved(array: np.ndarray, device: torch.device) -> Tensor:
    """Move an array to a device, without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def on_device(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    """Move a batch's inputs, targets and document starts to the device."""
    starts = None if batch.starts is None else moved(batch.starts, device)
    return moved(batch.inputs, device), moved(batch.targets, device), starts


def environment(device: torch.device) -> dict[str, Any]:
    """Describe the versions and the hardware that the bits depend on."""
    versions = {"ostro": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {package: version(package) for package in ("numpy", "tokenizers")}
    portable = {"portable": arithmetic().version} if arithmetic().is_portable else {}
    return {"versions": versions, "hardware": _hardware(device), "host": platform.node(), **portable}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = machine.cpu_info().get("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
