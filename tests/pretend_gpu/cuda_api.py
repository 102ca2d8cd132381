"""The rest of `torch.cuda` that a run calls: the generator, pinned memory, and streams on which all is done at once."""

from contextlib import nullcontext
from typing import Any

import torch

from tests.pretend_gpu import h100
from tests.pretend_gpu.tensor import GENERATOR, GPU


def _synchronize(*_: Any) -> None:
    """Reads a number back, so that it counts as the wait that it is."""
    torch.zeros((), device=GPU).item()


class Event:
    synchronize = _synchronize

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def record(self, stream: Any = None) -> None: ...

    def wait(self, stream: Any = None) -> None: ...

    def query(self) -> bool:
        return True


class Stream:
    synchronize = _synchronize

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def wait_event(self, event: Event) -> None: ...

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def install() -> None:
    h100.install()
    stream = Stream()
    replacements = {
        "_initialized": True,  # or else activation checkpointing does not keep the generator's state
        "default_generators": (GENERATOR,),
        "manual_seed": GENERATOR.manual_seed,
        "manual_seed_all": GENERATOR.manual_seed,
        "get_rng_state": lambda device=None: GENERATOR.get_state(),
        "set_rng_state": lambda state, device=None: GENERATOR.set_state(state),
        "synchronize": _synchronize,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: stream,
        "stream": lambda stream: nullcontext(),
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.Tensor.pin_memory = torch.Tensor.clone  # type: ignore[method-assign, assignment]
