"""One function for each command. Messages and progress go to the `ostro` logger.

from ostro import api

result = api.train("quickstart", {"train.steps": 100})
print(api.generate(result.run_dir, "def "))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ostro.api.corpora import batch, prepare
    from ostro.api.exchange import export, verify
    from ostro.api.inference import evaluate, evaluate_checkpoints, generate, load
    from ostro.api.questions import compare, plan, replay
    from ostro.api.slurm import launch_slurm
    from ostro.api.studies import report, scaling
    from ostro.api.sweeps import sweep
    from ostro.api.training import train

__all__ = [
    "batch",
    "compare",
    "evaluate",
    "evaluate_checkpoints",
    "export",
    "generate",
    "launch_slurm",
    "load",
    "plan",
    "prepare",
    "replay",
    "report",
    "scaling",
    "sweep",
    "train",
    "verify",
]

# Imported on first use, so that a command pays only for what it needs.
_MODULES = {
    "corpora": ("batch", "prepare"),
    "exchange": ("export", "verify"),
    "inference": ("evaluate", "evaluate_checkpoints", "generate", "load"),
    "questions": ("compare", "plan", "replay"),
    "slurm": ("launch_slurm",),
    "studies": ("report", "scaling"),
    "sweeps": ("sweep",),
    "training": ("train",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"ostro.api.{module}"), name)
    raise AttributeError(f"module 'ostro.api' has no attribute {name!r}")
