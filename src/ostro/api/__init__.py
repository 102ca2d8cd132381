"""Ostro's public surface: one function for each command, with its result's type, and the errors.

Messages and progress go to the `ostro` logger.

    from ostro import api

    result = api.train("quickstart", {"train.steps": 100})
    print(api.generate(result.run_dir, "def "))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ostro.config.loader import load_recipe
    from ostro.config.recipe import Recipe
    from ostro.errors import InputError, Interrupted, OstroError, RunError
    from ostro.evals.generation import Sample
    from ostro.evals.scoring import Scorer
    from ostro.tools.audit import Audit, audit
    from ostro.tools.compare import Comparison, compare
    from ostro.tools.data import Prepared, SeenBatch, batch, prepare
    from ostro.tools.doctor import Check, Diagnosis, doctor
    from ostro.tools.export import Exported, export
    from ostro.tools.inference import (
        Scored,
        evaluate,
        evaluate_checkpoints,
        generate,
        hidden_states,
        load,
        sample,
        score,
    )
    from ostro.tools.plan import Plan, plan
    from ostro.tools.ranking import Sweep
    from ostro.tools.replay import Replay, replay
    from ostro.tools.report import report
    from ostro.tools.scaling import ScalingLaw, scaling
    from ostro.tools.slurm import SlurmJob, launch_slurm
    from ostro.tools.status import RunStatus, Status, curves, status
    from ostro.tools.sweep import evaluate_sweep, sweep
    from ostro.tools.trace import Match, Trace, TracedText, trace
    from ostro.tools.train import train
    from ostro.tools.verify import Verification, verify
    from ostro.train.state import TrainResult

# Imported on first use, so that a command pays only for what it needs.
_MODULES = {
    "config.loader": ["load_recipe"],
    "config.recipe": ["Recipe"],
    "errors": ["InputError", "Interrupted", "OstroError", "RunError"],
    "evals.generation": ["Sample"],
    "evals.scoring": ["Scorer"],
    "tools.audit": ["Audit", "audit"],
    "tools.compare": ["Comparison", "compare"],
    "tools.data": ["Prepared", "SeenBatch", "batch", "prepare"],
    "tools.doctor": ["Check", "Diagnosis", "doctor"],
    "tools.export": ["Exported", "export"],
    "tools.inference": [
        "Scored",
        "evaluate",
        "evaluate_checkpoints",
        "generate",
        "hidden_states",
        "load",
        "sample",
        "score",
    ],
    "tools.plan": ["Plan", "plan"],
    "tools.ranking": ["Sweep"],
    "tools.replay": ["Replay", "replay"],
    "tools.report": ["report"],
    "tools.scaling": ["ScalingLaw", "scaling"],
    "tools.slurm": ["SlurmJob", "launch_slurm"],
    "tools.status": ["RunStatus", "Status", "curves", "status"],
    "tools.sweep": ["evaluate_sweep", "sweep"],
    "tools.trace": ["Match", "Trace", "TracedText", "trace"],
    "tools.train": ["train"],
    "tools.verify": ["Verification", "verify"],
    "train.state": ["TrainResult"],
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"ostro.{module}"), name)
    raise AttributeError(f"module 'ostro.api' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
