"""One rank's life: under Ostro's own launcher (as a program), or under torchrun."""

import json
import logging
import os
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ostro.errors import LESS_MEMORY, InputError, OstroError, RunError, if_out_of_memory

if TYPE_CHECKING:
    from ostro.parallel.world import World


def call(job: str, world: "World", arguments: dict[str, Any]) -> Any:
    from ostro.parallel.determinism import torch_defaults

    with if_out_of_memory(LESS_MEMORY), torch_defaults():
        return pkgutil.resolve_name(job)(world, **arguments)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _let_the_leader_speak_first(error: Exception, rank: int) -> None:
    """An explained failure is often the same on every rank, and is then no one rank's."""
    if rank and isinstance(error, OstroError):
        time.sleep(0.5)


def _describe(error: Exception, rank: int) -> str:
    if isinstance(error, OstroError):
        return str(error) if rank == 0 else f"On rank {rank}: {error}"
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def run_under_torchrun(work: Callable[["World"], Any]) -> Any:
    """Of the ranks that fail, the first tells why; the others end quietly."""
    import torch.distributed as dist

    from ostro.parallel.world import joined

    shared, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"ostro/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    try:
        with joined(store, rank, size) as world:
            return work(world)
    except Exception as error:
        _let_the_leader_speak_first(error, rank)
        try:
            first = store.add("failures", 1) == 1
        except RuntimeError:  # the store's host has failed, and has said why
            first = False
        if not first:
            time.sleep(1)  # torchrun ends every rank when one exits; let the first one speak
            raise SystemExit(1) from None
        raise (InputError if isinstance(error, InputError) else RunError)(_describe(error, rank)) from None


class _Relay(logging.Handler):
    """The pipe to the launcher."""

    def __init__(self, pipe: TextIO) -> None:
        super().__init__()
        self.pipe, self.sending = pipe, threading.Lock()

    def send(self, **message: Any) -> None:
        with self.sending:
            print(json.dumps(message), file=self.pipe, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        kept = {key: getattr(record, key, None) for key in ("name", "levelno", "levelname", "progress")}
        self.send(kind="log", record=kept | {"msg": record.getMessage()})


def _exit_with_launcher(store: Path) -> None:
    while os.read(0, 1):
        pass
    try:
        store.unlink(missing_ok=True)
        store.parent.rmdir()
    finally:
        os._exit(1)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_launcher, args=[Path(order["store"])], daemon=True).start()
    relay = _Relay(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # whatever a library prints stays out of the pipe
    logging.captureWarnings(True)
    logging.getLogger().addHandler(relay if order["rank"] == 0 else logging.NullHandler())
    logging.getLogger("ostro").setLevel(logging.DEBUG)
    try:
        import torch.distributed as dist

        from ostro.parallel.world import joined

        with joined(dist.FileStore(order["store"], order["size"]), order["rank"], order["size"]) as world:
            result = call(order["job"], world, order["arguments"])
            world.barrier()
    except Exception as error:
        _let_the_leader_speak_first(error, order["rank"])
        status, explained = getattr(error, "exit_status", 1), isinstance(error, OstroError)
        relay.send(kind="error", text=_describe(error, order["rank"]), status=status, explained=explained)
        threading.Event().wait()  # keep the sockets open, or the others would report a lost peer
    if order["rank"] == 0:
        relay.send(kind="result", value=result)
    sys.stderr.flush()


if __name__ == "__main__":
    main()
